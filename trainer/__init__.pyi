from .evaluation.evaluate import evaluate as evaluate
from .evaluation.evaluate import predict as predict
from .evaluation.explain import explain as explain
from .job.config import Job as Job
from .job.loading import load_job as load_job
from .run.export import export as export
from .training.loop import train as train
