import pytest

from hf_pretrain.runs.grpo import answer_reward


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("17 + 25 = 42.", 42, 1),
        ("42 is wrong, so 41", "42", 0),
        ("It costs $1,200.50 in all", "1200.5", 1),
        ("Pages 10-12", "12", 1),
        ("so it is -12", "12", 0),
        ("about .5", "1/2", 1),
        ("0", 0, 1),
        ("1/0", 1, 0),
        ("no number", 1, 0),
        ("**Answer:** 7 apples\nI checked it 2 times.", "3 + 4 = 7\n#### 7", 1),
        ("Answer: 3 + 4 = 7", 7, 1),
        ("Answer: 5, 6 or 7", 7, 0),
        ("Answer: 6\nNo, the answer is 7.", 7, 1),
        ("<think>Answer: 7</think> 6", 7, 0),
        (r"The answer is $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}", 1),
        (r"The answer is $\boxed{\frac{1}{2}}$.", "0.5", 1),
        (r"\boxed{\sqrt{2}}", "2", 0),
        ("<answer>\nNew  York\n</answer> I think", "new york", 1),
        ("Let me see.\nParis.", "Paris", 1),
        ("Not Paris", "Paris", 0),
        ("**Final Answer:**\n\n42", 42, 1),
        ("The answer is:\n\\[\n42\n\\]", 42, 1),
        ("**Answer**: Paris", "Paris", 1),
        ("The answer is 42. It took 2 steps.", 42, 1),
        ("#### Step 3: add\nThat makes 42.", 42, 1),
        ("#### Step 3: add\nThat makes 42.", 3, 0),
        ("#### 18\n\nQuestion: Ann has 3", 18, 1),
        ("#### Paris", "It is the capital.\n#### Paris", 1),
        (r"\boxed{1{,}200}", 1200, 1),
        (r"\boxed{\text{(B)}}", "B", 1),
        ("Half, or 50%", r"50\%", 1),
        ("She has -$5", -5, 1),
        ("0.00001", 1e-5, 1),
        ("NYC", ["New York", "nyc"], 1),
        ("Paris", ["New York", "nyc"], 0),
        ("#" * 5000, 1, 0),
        ("Answer: " * 1100 + "1", 1, 1),
        ("nan", float("nan"), None),
        ("", [], None),
        ("", None, None),
        ("", " ", None),
        ("9" * 5000, 9, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_answer_counts(completion, answer, reward):
    as_message = [{"role": "assistant", "content": completion}]
    assert answer_reward([completion, as_message], [answer] * 2) == [reward] * 2
