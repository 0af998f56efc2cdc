"""How far a run has come. Each checkpoint holds a copy."""

from pydantic import BaseModel

from dinrec.trainer.evaluation.metrics import Metrics


class Validation(BaseModel):
    step: int
    metrics: dict[str, int | float | None]
    scheduled: bool
    """False for the extra one at `train.max_steps`, which is forgotten if training goes on."""

    @property
    def merit(self) -> float:
        """The AUC, or minus the log loss where the rows have only one label."""
        return -(self.metrics["logloss"] or 0) if self.metrics["auc"] is None else self.metrics["auc"]


class Progress(BaseModel):
    steps: dict[str, int] = {"pretrain": 0, "train": 0}
    seconds: dict[str, float] = {"pretrain": 0, "train": 0}
    validations: list[Validation] = []

    def ranked(self) -> list[Validation]:
        """The best first, and of equal ones the earlier."""
        return sorted(self.validations, key=lambda validation: -validation.merit)

    def metrics_at(self, step: int) -> Metrics | None:
        return next((validation.metrics for validation in self.validations if validation.step == step), None)

    def scheduled(self) -> list[Validation]:
        return [validation for validation in self.validations if validation.scheduled]

    def steps_to_keep(self) -> set[int]:
        """The steps whose checkpoints are the best now, or will be if training goes on."""
        return {_best(validations).step for validations in (self.validations, self.scheduled()) if validations}

    def out_of_patience(self, patience: int) -> bool:
        scheduled = self.scheduled()
        return bool(scheduled) and len(scheduled) - 1 - scheduled.index(_best(scheduled)) >= patience


def _best(validations: list[Validation]) -> Validation:
    return max(validations, key=lambda validation: validation.merit)
