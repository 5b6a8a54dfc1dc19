from support import tiny
from support.variants import SIZES, Variant

BERT = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "vocab_size": tiny.VOCAB,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 640,  # more than an ordinary pass holds
    "type_vocab_size": 3,
    "layer_norm_eps": 1e-2,
}


def as_google_published(shapes):
    renamed = {name.replace("Norm.weight", "Norm.gamma"): shape for name, shape in shapes.items()}
    return {name.replace("Norm.bias", "Norm.beta"): shape for name, shape in renamed.items()}


OPTIONAL = ("token_types.weight",)

VARIANTS = {
    "bert": Variant(BERT, optional=OPTIONAL, encoder=True),
    "bert-masked": Variant(
        {**BERT, "architectures": ["BertForMaskedLM"]}, published=as_google_published, optional=OPTIONAL, encoder=True
    ),
}

# MPNet's padding token is among the test tokens. This one is not, since llama.cpp gives it a position.
ROBERTA = {**BERT, "architectures": ["XLMRobertaModel"], "model_type": "xlm-roberta", "type_vocab_size": 1}
ROBERTA |= {"pad_token_id": 2, "max_position_embeddings": 259}
DISTILBERT = {
    "architectures": ["DistilBertForMaskedLM"],
    "model_type": "distilbert",
    **{"vocab_size": tiny.VOCAB, "dim": 64, "hidden_dim": 160, "n_layers": 2, "n_heads": 2},
    "max_position_embeddings": tiny.CONTEXT,
    "type_vocab_size": 1,  # llama.cpp wants a count, which published models get from their WordPiece tokenizer
}
MPNET = {**BERT, "architectures": ["MPNetForMaskedLM"], "model_type": "mpnet", "max_position_embeddings": 258}
MODERN = {
    **{key: value for key, value in BERT.items() if key != "type_vocab_size"},
    "architectures": ["ModernBertModel"],
    "model_type": "modernbert",
    "num_hidden_layers": 3,
    "norm_eps": 1e-2,
    "local_attention": 22,
    "global_attn_every_n_layers": 2,
    "global_rope_theta": 5000.0,
    "local_rope_theta": 50.0,
    **{f"{role}_token_id": 1 for role in ("pad", "bos", "eos", "cls", "sep")},
}
# As published: the keys of Nomic's own code, and those of transformers.
NOMIC = {
    **BERT,
    "architectures": ["NomicBertModel"],
    "model_type": "nomic_bert",
    "auto_map": {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"},
    **{"n_embd": 64, "n_inner": 160, "n_layer": 2, "n_head": 2, "n_positions": 8192, "layer_norm_epsilon": 1e-2},
    **{"max_position_embeddings": 2048, "max_trained_positions": 2048, "activation_function": "swiglu"},
    **{"rotary_emb_base": 200, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None},
    **dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
    "rope_parameters": {"rope_theta": 200.0, "rope_type": "default"},
}
EMBEDDING_GEMMA = {
    **SIZES,
    "architectures": ["Gemma3TextModel"],
    "model_type": "gemma3_text",
    "use_bidirectional_attention": True,
    "sliding_window": 22,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 32,
    "rope_theta": 5000.0,
    "rope_local_base_freq": 50.0,
    "tie_word_embeddings": True,
}
DISTANCES = {"*relative_attention_bias*": lambda random, shape: random.normal(0, 2, shape)}

VARIANTS |= {
    "xlm-roberta": Variant(ROBERTA, optional=OPTIONAL, encoder=True),
    "distilbert": Variant(DISTILBERT, encoder=True),
    "mpnet": Variant(
        MPNET, DISTANCES, optional=(".padding",), encoder=True, converted=False, peer_runs=False, on_gpus=True
    ),
    "modern-bert": Variant(MODERN, encoder=True),
    "nomic-bert": Variant(NOMIC, optional=OPTIONAL, encoder=True),
    "gemma-embedding": Variant(EMBEDDING_GEMMA, unwritten=("attention.sliding_window_pattern",), encoder=True),
}
