"""What DeepEval's criteria metric does, done with evalpipe."""

import evalpipe as ep

CASE = {"query": "Say something.", "output": "Teapots are small volcanoes."}


def test_criteria_with_a_completion_function():
    prompts = []

    def complete(prompt: str) -> str:
        prompts.append(prompt)
        return '{"explanation": "A little absurd.", "score": 4}'

    funny = ep.builtin(
        "criteria", criteria="How funny it is", completion_function=complete, minimum_score=0.3
    )
    (score,) = funny.evaluate(CASE)
    assert (score.score, score.label, score.explanation) == (0.4, "pass", "A little absurd.")
    assert all(text in prompts[0] for text in ("How funny it is", *CASE.values()))
    assert (
        ep.builtin("criteria", criteria="Funny", completion_function=complete)
        .evaluate(CASE)[0]
        .label
        == "fail"
    )


def test_a_template_of_ones_own_with_a_score_out_of_100():
    def complete(prompt):
        assert prompt.startswith("Rate 1 to 100 for Wit: Teapots")
        return '{"reason": "Fine.", "score": 100}'

    template = "Rate 1 to 100 for {criteria}: {text}"
    wit = ep.builtin(
        "criteria", criteria="Wit", template=template, scale=(1, 100), completion_function=complete
    )
    assert [(score.score, score.explanation) for score in wit.evaluate(CASE)] == [(1, "Fine.")]
