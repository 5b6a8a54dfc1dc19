"""The loss, the norms' gradients, and the optimizers' steps."""

from collections.abc import Iterator

import ggml

import ggjit as gg
from op_cases import Case, random, uniform

ALPHA, BETAS, EPS, WD, STEP = 0.01, (0.9, 0.999), 1e-8, 0.1, 10


def _labelled() -> list[gg.Tensor]:
    return [random(64, 32000), gg.tensor(gg.soft_max(random(64, 32000)))]


def cases() -> Iterator[Case]:
    yield Case(
        "CROSS_ENTROPY_LOSS", "64 x 32000", _labelled, gg.cross_entropy_loss, lambda g, x, y: g.cross_entropy_loss(x, y)
    )
    yield Case(
        "CROSS_ENTROPY_LOSS_BACK",
        "64 x 32000",
        lambda: [*_labelled(), gg.tensor([0.5])],
        lambda x, y, outer: gg.grad(gg.cross_entropy_loss(x, y) * outer, [x]),
        lambda g, x, y, outer: g.cross_entropy_loss_back(outer, x, y),
    )
    yield Case(
        "RMS_NORM_BACK",
        "512 x 4096",
        lambda: [random(512, 4096), random(512, 4096)],
        lambda x, outer: gg.grad(gg.sum(gg.rms_norm(x, 1e-5) * outer), [x]),
        lambda g, x, outer: g.rms_norm_back(outer, x, 1e-5),
    )
    yield Case(
        "SOFT_MAX_BACK",
        "8 x 512 x 512, with the forward pass",
        lambda: [random(8, 512, 512), random(8, 512, 512)],
        lambda x, outer: gg.grad(gg.sum(gg.soft_max(x, scale=0.125) * outer), [x]),
        lambda g, x, outer: g.soft_max_ext_back(outer, g.soft_max_ext(x, None, 0.125, 0.0), 0.125, 0.0),
    )

    def trained(a: object) -> object:
        ggml.call("set_param", a)
        return a

    settings = [ALPHA, *BETAS, EPS, WD, *(1 / (1 - beta**STEP) for beta in BETAS)]
    yield Case(
        "OPT_STEP_ADAMW",
        "1024 x 2048",
        lambda: [*(random(1024, 2048) for _ in range(3)), uniform(1024, 2048), gg.tensor(settings)],
        lambda a, grad, m, v, _: gg.opt_step_adamw(a, grad, m, v, STEP, ALPHA, *BETAS, EPS, WD)[0],
        lambda g, a, *rest: g.opt_step_adamw(trained(a), *rest),
        donate=(0, 2, 3),
    )
    yield Case(
        "OPT_STEP_SGD",
        "1024 x 2048",
        lambda: [random(1024, 2048), random(1024, 2048), gg.tensor([ALPHA, WD])],
        lambda a, grad, _: gg.opt_step_sgd(a, grad, ALPHA, WD),
        lambda g, a, *rest: g.opt_step_sgd(trained(a), *rest),
        donate=(0,),
    )
