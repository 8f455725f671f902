"""Finding out, before a run, that every site is there and has approved the study with the same roster."""

from collections.abc import Mapping, Sequence

from surlon.errors import RunError
from surlon.protocol.codes import Code
from surlon.protocol.messages import Greeting, Header, Reply, Request, Terms
from surlon.protocol.roster import FEWEST_SITES_TO_HIDE_AMONG
from surlon_server.courier import Courier
from surlon_server.federation import raise_refusals


def possible_rosters(enrolled: Sequence[str]) -> list[frozenset[str]]:
    """A study that names no sites was approved with all that were enrolled by then, so later ones change nothing."""
    fewest = min(FEWEST_SITES_TO_HIDE_AMONG, len(enrolled))
    return [frozenset(enrolled[:size]) for size in range(len(enrolled), fewest - 1, -1)]


def agree_on_roster(courier: Courier, study: str, rosters: Sequence[frozenset[str]]) -> frozenset[str]:
    """The one of `rosters` with which all its members have approved the study of this hash."""
    request = Request(Header(terms=Terms(study=study, roster="0" * 64, run="0" * 32), kind="greet"))
    heard: dict[str, frozenset[str] | Code] = {}
    for site, reply in courier.exchange(request):
        heard[site] = _approved_roster(site, reply)
        for roster in rosters:
            if all(heard.get(member) == roster for member in roster):
                return roster
        if all(_objections(heard, roster) for roster in rosters):
            break
    likeliest = max(rosters, key=list(heard.values()).count)
    raise_refusals(_objections(heard, likeliest), "The study")
    raise AssertionError("every site answered, so each roster is either agreed or objected to")


def _approved_roster(site: str, reply: Reply) -> frozenset[str] | Code:
    if reply.code is not Code.OK:
        return reply.code if reply.code is not Code.WITHHELD else Code.POLICY
    try:
        return frozenset(Greeting.unpack(reply.description, reply.blob).sites)
    except ValueError as error:
        raise RunError(f"The reply of site {site} is refused: its greeting is malformed.") from error


def _objections(heard: Mapping[str, frozenset[str] | Code], roster: frozenset[str]) -> dict[str, Code]:
    return {
        site: said if isinstance(said, Code) else Code.ROSTER_CHANGED
        for site, said in sorted(heard.items())
        if site in roster and said != roster
    }
