"""Our proofs, checked by Go's sumdb/tlog."""

import json
import shutil
import subprocess
from pathlib import Path

from delivery.subscribers.reading import rows

from ops.servers.programs import Program, find_or_install

MODULE = "golang.org/x/mod@v0.17.0"


def test_go_accepts_our_proofs_and_refuses_forged_ones(kafka):
    folder, go = kafka.folder, find_or_install(Program("go", debian="golang-go"))
    shutil.copy(Path(__file__).parent / "tlog/main.go", folder)
    for words in (["mod", "init", "check"], ["get", MODULE], ["build", "-o", "check", "."]):
        subprocess.run([go, *words], cwd=folder, check=True)
    for name, value in (("first", 0), ("second", 1)):
        kafka.poll(rows(5000, value=value))
        (folder / name).write_text(kafka.call("ledger head").stdout)

    def check(proof, *heads):
        (folder / "proof").write_text(json.dumps(proof))
        command = [folder / "check", "proof", *heads]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout

    for key in (0, 2500, 4999):
        (proof,) = kafka.results("ledger prove", key, "--head", "second")
        assert check(proof, "second") == "2 checked\n"
    proof["entries"][0]["path"][3] = "00" * 32
    assert check(proof, "second") == ""
    (proof,) = kafka.results("ledger prove", "--head", "first", "--head", "second")
    assert check(proof, "first", "second") == "4 checked\n"
    proof["chains"][0]["path"].reverse()
    assert check(proof, "first", "second") == ""
