"""Train a model: deepspeed train/main.py [--config FILE] [--overwrite] [KEY=VALUE ...]"""

import argparse
from collections.abc import Callable, Sequence

from pangu_dialogue.train.backend.ranks import Rank, one_message_for_user_errors, settle_on_cpu_without_cuda
from pangu_dialogue.train.launcher.rank_parent import fork_per_attempt
from pangu_dialogue.train.recipes import DEFAULT_RECIPE, decode_config, load_run_config


def main(argv: Sequence[str] | None = None, on_start: Callable[[Rank], None] = lambda _: None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", default=DEFAULT_RECIPE, help="a YAML file, or the name of a packaged recipe")
    parser.add_argument("--overwrite", action="store_true", help="replace a model/ folder that has been changed")
    parser.add_argument("--encoded-config", help=argparse.SUPPRESS)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher also gives it in the environment.
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for example train.max_steps=100")
    arguments = parser.parse_intermixed_args(argv)

    with one_message_for_user_errors():
        encoded = arguments.encoded_config
        config = decode_config(encoded) if encoded else load_run_config(arguments.config, arguments.overrides)
        rank = Rank.from_environment()
        if encoded and config.watchdog.enabled:  # Only the supervisor encodes a config.
            fork_per_attempt(config.output_dir, rank.index, preload="pangu_dialogue.train.stages")
        settle_on_cpu_without_cuda()
        on_start(rank)
        # Imported late, so that a mistake in the config is reported at once.
        from pangu_dialogue.train.backend.process_group import joined_job
        from pangu_dialogue.train.stages import train_stages

        with joined_job(rank) as job:
            train_stages(config, job, overwrite=arguments.overwrite)


if __name__ == "__main__":
    main()
