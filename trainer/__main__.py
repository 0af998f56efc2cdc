"""`torchrun ... -m dinrec.trainer job.toml --out RUN [--set KEY=VALUE ...]`"""

from argparse import ArgumentParser

from dinrec import trainer
from dinrec.trainer.distributed.process import run_rank, show_log
from dinrec.trainer.distributed.ranks import launcher_store
from dinrec.trainer.job.loading import parse_overrides


def main() -> None:
    parser = ArgumentParser("torchrun ... -m dinrec.trainer", description="Train as one of torchrun's ranks.")
    parser.add_argument("job", help="the job's TOML file")
    parser.add_argument("--out", required=True, metavar="RUN", help="the run folder; the same one again resumes")
    parser.add_argument("--set", action="extend", nargs="+", default=[], metavar="KEY=VALUE", help="change a setting")
    arguments = parser.parse_args()

    def work() -> None:
        job = trainer.load_job(arguments.job, parse_overrides(arguments.set))
        trainer.train(job, arguments.out)

    show_log()
    run_rank(work, *launcher_store())


if __name__ == "__main__":
    main()
