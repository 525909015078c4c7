"""Turn --decoding and --set into DecodingOptions."""

from collections.abc import Mapping, Sequence

from pangu_dialogue.decoding import PRESETS, DecodingOptions, decoding_options
from pangu_dialogue.errors import ConfigError


def chosen_options(
    preset: str,
    changes: Sequence[str] | None,
    presets: Mapping[str, DecodingOptions] = PRESETS,
    retrieve_from: str | None = None,
) -> DecodingOptions:
    """Commands also call this before they load the model, without its presets, to report a typo at once."""
    options = decoding_options(preset, presets).with_overrides(changes or ())
    if retrieve_from and not options.retrieved:
        raise ConfigError(
            "--retrieve-from: these options retrieve nothing. Add --decoding ranked, or --set retrieved=8."
        )
    return options


def evaluated_options(
    preset: str,
    changes: Sequence[str] | None,
    presets: Mapping[str, DecodingOptions] = PRESETS,
    retrieve_from: str | None = None,
) -> DecodingOptions:
    """For replies that are judged. They end by themselves, unless --set or the model's own preset limits them."""
    from pangu_dialogue.eval.backends.token_limit import without_default_limit

    unlimited = {name: without_default_limit(options) for name, options in presets.items()}
    return chosen_options(preset, changes, unlimited, retrieve_from)
