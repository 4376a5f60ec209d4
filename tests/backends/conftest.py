import pytest
import torch
from synthetic_documents import PARTS
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A bag of random word vectors."""
    words = ["?", "how", "why", "when", *(f"{letter}{i}" for letter in "ps" for i in range(2 * PARTS))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    torch.manual_seed(0)
    network = BertModel(
        BertConfig(vocab_size=len(words), hidden_size=96, num_hidden_layers=1, intermediate_size=8)
    )
    network.embeddings.position_embeddings.weight.data *= 0
    network.embeddings.token_type_embeddings.weight.data *= 0
    directory = tmp_path_factory.mktemp("embedder")
    network.save_pretrained(directory)
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="?").save_pretrained(directory)
    return str(directory)
