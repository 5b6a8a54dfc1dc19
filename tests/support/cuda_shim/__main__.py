"""ggjit's command line over the shim: `PYTHONPATH=tests python -m support.cuda_shim ops --device cuda --check`."""

from ggjit.cli import main
from support import cuda_shim

cuda_shim.install()
main()
