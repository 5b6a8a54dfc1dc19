"""Request fields of OpenAI, llama.cpp, vLLM and their kin that would change an answer, and that ggjit does not honour.

Clients send many of them at the value that switches them off, and that is accepted. A field that only tunes one of
these, such as `adaptive_decay`, does nothing while it is off.
"""

from collections.abc import Container, Mapping
from typing import Any

from ggjit.server.errors import unsupported

_OFF_AT: dict[tuple[Any, ...], str] = {
    (0,): """dynamic_temperature top_a
        smoothing_factor epsilon_cutoff eta_cutoff no_repeat_ngram_size penalty_alpha n_indent n_probs min_tokens
        min_new_tokens min_length use_beam_search include_stop_str_in_output no_stop_trim grammar_lazy token_healing
        post_sampling_probs return_token_ids return_tokens_as_token_ids temperature_last ban_eos_token echo
        nsigma skew safe_prompt reasoning_in_content""",
    (1,): """tfs_z tfs guidance_scale cfg_scale num_beams best_of n_cmpl skip_special_tokens do_sample
        include_reasoning separate_reasoning normalize use_activation encoder_repetition_penalty add_bos_token
        parse_tool_calls""",
    (0, 1): "min_keep",
    (0, -1): "t_max_predict_ms",
    (-1,): "adaptive_target reasoning_budget reasoning_budget_tokens thinking_budget thinking_budget_tokens",
    (2,): "embd_normalize",
    ("auto", "deepseek"): "reasoning_format",
    (): """lora lora_path stop_token_ids stop_sequences stop_regex allowed_token_ids bad_words banned_tokens
        banned_strings custom_token_bans logits_processors custom_logit_processor grammar_triggers guided_json
        guided_regex guided_choice guided_grammar structured_outputs structural_tag ebnf negative_prompt chat_template
        documents system instructions tools suffix input_prefix input_suffix input_extra image_data prompt_embeds
        prompt_name response_fields logprob_token_ids max_output_tokens truncate_prompt_tokens
        prompt_logprobs thinking_token_budget repetition_detection generation_prompt grammar_string bad_words_ids
        lora_request random_seed max_tokens_per_doc max_chunks_per_doc rank_fields""",
}
OFF = {name: values for values, names in _OFF_AT.items() for name in names.split()}


def refuse_unsupported(body: Mapping[str, Any], supported: Container[str]) -> None:
    for name, value in body.items():
        if name in OFF and name not in supported and value not in (None, "", [], {}, *OFF[name]):
            raise unsupported(f"{name}; leave it out", name)
