"""The demo's comparison of the GPU backends."""

import re

from tests.support.commands import run_command


def test_demo_compares_resident_kernel_with_launches(gpu):
    result = run_command("demo", "--backend", "gpu", "--dtype", "float32")
    assert (result.returncode, result.stderr) == (0, "")

    def parse_counts(label):
        row = re.search(rf"\n{label} +\d\S* us +([\d,]+) +([\d,]+)\n", result.stdout)
        return [int(count.replace(",", "")) for count in row.groups()]

    launch_count, particle_count = parse_counts("resident kernel")
    assert launch_count < particle_count / 10
    launch_count, particle_count = parse_counts("one launch per particle")
    assert launch_count == particle_count
