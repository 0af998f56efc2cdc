from .explaining import explain as explain
from .exporting import export as export
from .finished import evaluate as evaluate
from .finished import predict as predict
from .job import Job as Job
from .job import load_job as load_job
from .loop import train as train
