import pytest
import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel

from hf_pretrain.fastpaths.bert_copies import CopyEncoder

CELL = list(range(2, 42))
ROWS = {
    "deletions": [CELL[:at] + CELL[at + 1 :] for at in range(10, 17)],
    "moved to the front": [[CELL[at], *CELL[:at], *CELL[at + 1 :]] for at in range(34, 40)],
    "equal": [CELL] * 3,
    "far apart": [CELL[:at] + CELL[at + 1 :] for at in (0, 39, 20, 0)],
}


@pytest.mark.parametrize("sharpness", [1, 300])
@pytest.mark.parametrize("name", ROWS)
def test_copies_equal_the_plain_pass(name, sharpness, monkeypatch):
    """With sharp attention, the scores of one query differ by more than an exponential can hold."""
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    bert = BertModel(BertConfig(vocab_size=42, **shape)).double().eval()
    with torch.no_grad():
        for weight in bert.parameters():
            weight.add_(torch.randn_like(weight) * 0.3)
        bert.encoder.layer[0].attention.self.query.weight.mul_(sharpness)
    input_ids = torch.tensor(ROWS[name])
    for depth in range(3):
        encode = CopyEncoder(bert, depth)
        expected = encode.plain(input_ids)
        torch.testing.assert_close(encode(input_ids), expected, atol=1e-10, rtol=0)
        torch.testing.assert_close(encode(input_ids, first_only=True), expected[:, :1], atol=1e-10, rtol=0)
    if name != "far apart":  # The first layer's attention is shared.
        monkeypatch.delattr(F, "scaled_dot_product_attention")
        CopyEncoder(bert, 1)(input_ids)
