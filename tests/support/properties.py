"""For properties of the form "it is right, or it is refused", which a parser that refused everything would have too."""

from hypothesis import given, settings
from hypothesis import strategies as st


def share(check, inputs, examples=200):
    """Runs `check` on generated inputs, and returns the share for which it says that the input was taken."""
    answers = []

    @settings(max_examples=examples)
    @given(inputs)
    def run(one):
        answers.append(bool(check(one)))

    run()
    return sum(answers) / len(answers)


@st.composite
def mistyped(draw, valid, noise):
    """One of the `valid` texts, with up to two places deleted, replaced or added to."""
    typed = draw(st.sampled_from(valid))
    for _ in range(draw(st.integers(0, 2))):
        start = draw(st.integers(0, len(typed)))
        end = start + draw(st.integers(0, 3))
        typed = typed[:start] + draw(st.text(noise, max_size=3) | st.text(max_size=3)) + typed[end:]
    return typed
