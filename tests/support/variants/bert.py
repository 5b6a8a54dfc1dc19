from support import tiny
from support.variants import Variant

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
