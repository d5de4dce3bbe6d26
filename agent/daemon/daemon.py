"""The agent: its parts put together, started, reloaded and stopped."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket

from msgspec import structs

from agent import __version__
from agent.children.launcher import Launcher
from agent.config import credentials
from agent.config.files import ConfigError
from agent.config.schema import Config
from agent.daemon.http import listeners
from agent.daemon.http.routes import Routes
from agent.daemon.notify import Notifier
from agent.daemon.parts import assemble
from agent.daemon.systemd import Systemd
from agent.engine import configuration
from agent.engine.configuration import read_config
from agent.engine.node import Node
from agent.engine.timers import CheckTimers
from agent.events.kinds import Change, Event, GateAnswered, Voided
from agent.reasons import CONFIG_REJECTED, NOT_LISTENING, RESTART_NEEDED, WRONG_PRESET
from agent.state import keys
from agent.state.overrides import Overrides
from agent.state.store import Store
from agent.tasks import Tasks, in_thread
from checks import Finding

log = logging.getLogger(__name__)

_LAST_REQUEST_SECONDS = 2.0  # for requests in flight at a stop
_LAST_GATE_SECONDS = 16.0  # under the unit's TimeoutStopSec
_REBIND_SECONDS = 5.0
_STATE_FOLDER = "agent"  # among the mounts that are watched; no check can have this name


class Daemon:
    def __init__(self, config_file: str | None, config: Config, systemd: Systemd, launcher: Launcher) -> None:
        self._config_file, self._systemd = config_file, systemd
        self._tasks = Tasks()
        store = Store(config.paths.state_dir, writable=True)
        self._node = node = Node(config, store, launcher, watch=True)
        self._parts = parts = assemble(node, saves_grace=True)
        self._notices = parts.notices
        CheckTimers(node, parts.monitor, self._tasks, parts.holds.blocked_reason, self._is_paused)
        parts.teller.follow(failures=True)
        self._notifier = Notifier(
            node, parts.notices, lambda: parts.link.table().node_name(), parts.running_jobs.running
        )
        self._routes = Routes(parts, self._tasks)
        self._tcp = listeners.TcpServer(self._routes)
        self._has_credentials = asyncio.Event()
        self._reloading = asyncio.Lock()
        self._pause_timer: asyncio.TimerHandle | None = None
        self._restarting = False
        node.events.subscribe(Change, lambda _: self._time_pause())

    async def run(self, rejection: Finding | None) -> bool:
        """True if the agent must start again, to read a state folder that was mounted late."""
        loop, store, config = asyncio.get_running_loop(), self._node.store, self._node.config
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stopping.set)
        loop.add_signal_handler(signal.SIGHUP, lambda: self._tasks.start(self._reload()))
        try:
            self._tcp.token, self._tcp.tls = credentials.read(config.agent)
            self._has_credentials.set()
        except ConfigError as error:
            if store.get(keys.LAST_GOOD_CONFIG) is None:
                raise
            # A token lost across the fleet must neither take the gates away nor open the port.
            rejection = CONFIG_REJECTED("config", f"{error} (TCP stays closed until a good reload)")
        activated, port = self._systemd.unix_listener, self._systemd.tcp_listener(config.agent.listen)
        local = listeners.SocketServer(self._routes)
        local.start(activated or listeners.bind_unix(config.paths.socket))
        log.info("healthctl %s is listening on %s", __version__, config.paths.socket)
        if config.agent.listen or port:
            self._tasks.start(self._serve_tcp(port))
        self._adopt(config, rejection)
        self._parts.link.follow()
        self._tasks.start(self._parts.running_jobs.watch())
        self._tasks.start(self._notifier.run())
        for finding in store.findings():
            log.warning("%s", finding)
        if self._systemd.watchdog_seconds:
            self._tasks.start(self._feed_watchdog())
        gc.freeze()  # what start-up made is never garbage, so no collection need walk it
        self._systemd.notify("READY=1")

        self._watch_state_folder(stopping)
        await stopping.wait()
        self._systemd.notify("STOPPING=1")
        if not activated:
            with contextlib.suppress(OSError):
                os.unlink(config.paths.socket)
        # With a successor to take the queue, a restart need fail no gate request, not even a slow one.
        gate_seconds = _LAST_GATE_SECONDS if activated else 0
        await asyncio.gather(
            *(server.stop(_LAST_REQUEST_SECONDS, gate_seconds) for server in (local, self._tcp))
        )
        self._node.events.close()
        self._parts.link.stop()
        self._parts.teller.stop()
        self._tasks.cancel()
        await store.flush()
        self._parts.monitor.close()
        if store.replaced:
            await self._hand_over_state()
        log.info("stopped")
        return self._restarting

    def _watch_state_folder(self, stopping: asyncio.Event) -> None:
        """Every part reads its state once, at the start, so a new state takes a new start."""
        node, store = self._node, self._node.store

        def look(event: Event) -> None:
            if isinstance(event, Voided) and event.check == _STATE_FOLDER:
                store.notice_replacement()  # at once, since a gate may be about to answer
            if store.replaced and not stopping.is_set():
                log.warning("%s has been mounted; starting again with its state", store.folder)
                self._restarting = True
                stopping.set()

        node.watchers.mounts.watch(_STATE_FOLDER, os.path.realpath(node.config.paths.state_dir))
        for kind in (Voided, Change, GateAnswered):
            node.events.subscribe(kind, look)

    async def _hand_over_state(self) -> None:
        mounted = Store(self._node.store.folder, writable=True)
        overrides = Overrides.read(mounted)
        overrides.take_in(self._parts.overrides)
        overrides.save(mounted)
        self._node.store.hand_over(mounted)
        await mounted.flush()

    def _adopt(self, config: Config, rejection: Finding | None) -> None:
        self._notices.set(CONFIG_REJECTED, rejection)
        self._notices.set(WRONG_PRESET, configuration.preset_warning(config))
        if config.source.choice:
            log.info("preset: %s", config.source.choice)
        if not config.checks:
            log.warning("no check is enabled, so every gate admits")
        if not config.agent.enforce:
            log.info("observing only: no gate denies, and nothing is drained")
        self._node.store.put(keys.LAST_GOOD_CONFIG, config.documents)
        self._node.adopt(config)

    async def _reload(self) -> None:
        async with self._reloading:
            self._systemd.notify("RELOADING=1")
            before = self._node.config
            try:
                config = await in_thread(read_config, self._config_file)
                token, tls = credentials.read(config.agent)
            except ConfigError as error:
                self._notices.set(CONFIG_REJECTED, configuration.rejection(error))
            else:
                fixed = config.paths != before.paths or config.agent.listen != before.agent.listen
                detail = "[paths] or agent.listen changed; the old values hold until a restart"
                self._notices.set(RESTART_NEEDED, RESTART_NEEDED("config", detail) if fixed else None)
                self._tcp.token, self._tcp.tls = token, tls
                self._has_credentials.set()
                agent = structs.replace(config.agent, listen=before.agent.listen)
                self._adopt(structs.replace(config, paths=before.paths, agent=agent), None)
                log.info("reloaded the config")
            finally:
                self._systemd.notify("READY=1")

    async def _serve_tcp(self, listener: socket.socket | None) -> None:
        """A job can take the port while we are down. That must not cost the node its gate."""
        listen = self._node.config.agent.listen
        await self._has_credentials.wait()
        while listener is None:
            try:
                listener = await in_thread(listeners.bind_tcp, listen)
                self._systemd.keep(listener, listen)
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
                self._notices.set(NOT_LISTENING, NOT_LISTENING(listen, f"cannot listen on {listen}: {cause}"))
                await asyncio.sleep(_REBIND_SECONDS)
        self._notices.set(NOT_LISTENING, None)
        host, port = listener.getsockname()[:2]
        url = f"{'https' if self._tcp.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        log.info("status page %s/  metrics %s/metrics  gate %s/gate/prolog", url, url, url)
        self._tcp.start(listener)

    async def _feed_watchdog(self) -> None:
        while True:
            self._systemd.notify("WATCHDOG=1")
            await asyncio.sleep(self._systemd.watchdog_seconds / 3)

    def _is_paused(self) -> bool:
        return self._parts.overrides.pause is not None

    def _time_pause(self) -> None:
        if self._pause_timer:
            self._pause_timer.cancel()
        if self._is_paused():
            self._tasks.start(self._parts.operators.follow_pause())
            self._pause_timer = asyncio.get_running_loop().call_later(1, self._time_pause)
