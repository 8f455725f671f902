"""`server offer`: sending a study to the sites for their review."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from surlon.data.study_file import StudySource, load_study
from surlon.protocol.codes import Code
from surlon.protocol.messages import Greeting, Header, Request, Terms
from surlon.protocol.offers import Offer
from surlon.service.database import databases_in
from surlon_server.federation import raise_refusals
from surlon_server.folder import ServerFolder
from surlon_server.link.grid import LinkGrid
from surlon_server.retrying_transport import to_invited_sites


def offer(
    path: Path | str, study: StudySource, *, tell: Callable[[str], None] = lambda notice: None
) -> dict[str, bool]:
    """Send a study to its sites, waiting for any that is missing. It approves nothing, and may be repeated.

    Args:
        path: The coordinator's folder. `start_server` must be running.
        study: A study, its TOML file, or a mapping of the same shape.
        tell: Called with each notice, such as which site is being waited for.

    Returns:
        For each site, whether it has approved the study with these sites, and can answer for it.

    Examples:
        >>> offer("coordinator", "study.toml")  # doctest: +SKIP
        {'east': True, 'north': False, 'west': False}
    """
    folder, study = ServerFolder.existing(path), load_study(study)
    with databases_in(folder.state), closing(LinkGrid(folder)) as grid:
        transport = to_invited_sites(grid, folder, study, tell)
        sites = tuple(transport.nodes)
        request = Request(Header(terms=Terms.before_a_run(study), kind="offer"), *Offer.of(study, sites).pack())
        codes: dict[str, Code] = {site: reply.code for site, reply in transport.exchange(request)}
        raise_refusals(codes, "The offer")
        heard = dict(transport.greet(study))
    return {site: isinstance(said := heard[site], Greeting) and said.sites == sites for site in sites}
