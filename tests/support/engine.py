"""One rank of the engine in the test's own process, where it starts at once and can be watched."""

from dataclasses import dataclass, field

from trireme.engine.check import fetch
from trireme.engine.messages import Launch, Submit
from trireme.engine.startup import make_engine, start_rank
from trireme.options import ModelOptions
from trireme.request import Fields


@dataclass
class Output:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str = ""
    error: str = ""


class LocalEngine:
    def __init__(self, folder, **flags):
        setup = fetch(ModelOptions.parse({"model_id": folder, **flags}))
        launch = Launch(
            setup.options, setup.limits, str(setup.source.folder), str(setup.converted_tokenizer), 1, "", []
        )
        self.rank = start_rank(launch, 0)
        self.steps = []
        self.engine = make_engine(launch, self.rank, self._run)
        self.tokenizer = setup.tokenizer()

    def generate(self, prompts, each=None, **fields):
        """`each` holds further fields for each prompt."""
        outputs = {}
        for number, prompt in enumerate(prompts):
            values = {"input_ids": prompt, "return_log_probs": True, **fields, **(each[number] if each else {})}
            request = self.tokenizer.tokenize(Fields.parse(values), self.rank.limits).admit(self.rank.limits)
            self.engine.submit(Submit(str(number), request))
            outputs[str(number)] = Output()
        while not self.engine.idle:
            for update in self.engine.step():
                output = outputs[update.id]
                output.finish_reason, output.error = update.finish_reason, update.error
                output.prompt_logprobs += update.prompt_logprobs
                if update.token:
                    output.token_ids.append(update.token.id)
                    output.logprobs.append(update.token.logprob)
        return list(outputs.values())

    def _run(self, chunks):
        self.steps.append([(chunk.start, len(chunk.tokens)) for chunk in chunks])
        return self.rank.runner.run(chunks)
