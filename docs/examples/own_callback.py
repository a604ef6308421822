"""A callback of your own, which works on every engine, under a Trainer and inside a Loop."""

import lightning_ballast as lb


class SkipLargeGradients(lb.StepCallback):
    judges = True  # It may withhold a step, and it reads the loss and the norm.

    def __init__(self, limit):
        self.limit, self.skipped = limit, 0

    def judge(self, step):
        if step.readings.norm <= self.limit:
            return lb.Verdict.APPLY
        self.skipped += 1
        step.host.log({"skipped_steps": self.skipped})
        return lb.Verdict.SKIP

    def state_dict(self):
        return {"skipped": self.skipped}

    def load_state_dict(self, state):
        self.skipped = state["skipped"]
