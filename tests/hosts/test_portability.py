import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PARTICULAR = re.compile(
    r"sys\.platform|(?<!\")os\.(name|fork|register_at_fork|fsync|replace|rename|getuid)\b|\b(fcntl|msvcrt)\b"
    r"|\bSIG(KILL|HUP|ALRM|USR\d|QUIT|PIPE|CHLD)\b|add_signal_handler|clock_gettime"
)


def test_one_folder_has_all_the_code_for_particular_operating_systems():
    sources = [path for package in ROOT.glob("[!.]*/perdure*") for path in package.rglob("*.py")]
    assert {path.parent.name for path in sources if PARTICULAR.search(path.read_text("utf-8"))} == {"system"}
