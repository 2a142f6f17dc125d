"""For tests that get one answer in several ways."""

from trireme.sampling.ngram import NgramProposer


def computed(engine):
    """The tokens that a LocalEngine's steps have held."""
    return sum(count for step in engine.steps for _, count in step)


def draft_from(monkeypatch, prompts, outputs):
    """A random model copies nothing, so the drafts come from its known answers, with mistakes among them."""
    wholes = [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]

    def propose(_, tokens, most):
        whole = next((whole for whole in wholes if whole[: len(tokens)] == tokens), [])
        return [token if place % 7 else 3 for place, token in enumerate(whole)][len(tokens) :][: max(most, 0)]

    monkeypatch.setattr(NgramProposer, "propose", propose)
