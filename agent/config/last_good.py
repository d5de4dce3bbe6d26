"""One typo, rolled out to every node, must not empty the cluster: fall back on the last good config."""

from collections.abc import Callable

from agent.config import files
from agent.config.files import ConfigError
from agent.config.load import Document, build, load
from agent.config.schema import Config
from agent.reasons import CONFIG_REJECTED
from agent.state.store import Store
from checks import Finding

KEY = "config"


def load_or_last_good(
    named: str | None, prove: Callable[[Config], object] = lambda config: None
) -> tuple[Config, Finding | None]:
    """`prove` raises ConfigError for a config that loads and yet cannot be used."""
    try:
        prove(config := load(named))
        return config, None
    except ConfigError as error:
        documents = Store(files.locate(named)["state_dir"]).get(KEY, list[Document])
        if documents is None:
            raise
        try:
            return build(documents), rejection(error)  # unproved, as there is nothing further to fall back on
        except ConfigError:
            raise error from None


def rejection(error: ConfigError) -> Finding:
    return CONFIG_REJECTED("config", f"{error} (carrying on with the last good config)")
