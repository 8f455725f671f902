"""An HTTP proxy on loopback that stands for a hospital's link: it can be slow, and it can be cut."""

import asyncio
import threading
import time
from contextlib import suppress


class Relay:
    """Tunnels CONNECT requests to one port on loopback, and refuses every other destination."""

    def __init__(self, port: int, delay: float = 0) -> None:
        """`delay` is in seconds, each way."""
        self._port, self._delay = port, delay
        self._is_cut = False
        self._writers: set[asyncio.StreamWriter] = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._tunnel, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def cut(self) -> None:
        """Reset every connection, with whatever is on its way, and take no new one until `mend`."""
        self._is_cut = True
        self._loop.call_soon_threadsafe(self._reset)

    def mend(self) -> None:
        self._is_cut = False

    def close(self) -> None:
        async def wind_down() -> None:
            self._server.close()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

        self.cut()
        asyncio.run_coroutine_threadsafe(wind_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _reset(self) -> None:
        for writer in self._writers:
            writer.transport.abort()

    async def _tunnel(self, from_site: asyncio.StreamReader, to_site: asyncio.StreamWriter) -> None:
        writers = [to_site]
        self._writers.add(to_site)
        with suppress(OSError, asyncio.IncompleteReadError):
            request = await from_site.readuntil(b"\r\n\r\n")
            if not request.startswith(f"CONNECT 127.0.0.1:{self._port} ".encode()):
                to_site.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
            elif not self._is_cut:
                from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
                writers.append(to_server)
                self._writers.add(to_server)
                to_site.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await asyncio.gather(self._carry(from_site, to_server), self._carry(from_server, to_site))
        for writer in writers:
            writer.close()
            self._writers.remove(writer)

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        on_its_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def take() -> None:
            with suppress(OSError):
                while data := await reader.read(2**20):
                    on_its_way.put_nowait((time.monotonic() + self._delay, data))
            on_its_way.put_nowait((0, b""))

        async def hand_over() -> None:
            while (item := await on_its_way.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                if not writer.is_closing():
                    writer.write(item[1])
            writer.close()

        await asyncio.gather(take(), hand_over())
