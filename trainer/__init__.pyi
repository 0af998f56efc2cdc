from .explaining import explain as explain
from .exporting import export as export
from .job import Job as Job
from .job import load_job as load_job
from .loop import train as train
from .scoring import evaluate as evaluate
from .scoring import predict as predict
