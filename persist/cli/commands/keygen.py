"""`persist keygen`: generates a CURVE key pair for a service or a client."""

from pathlib import Path
from typing import Annotated

import typer

from persist.cli.output.terminal import print_stdout

app = typer.Typer()


@app.command("keygen")
def generate_keys(
    name: Annotated[Path, typer.Argument(metavar="NAME", help="Writes NAME.key and NAME.key_secret.")],
) -> None:
    """Generate a key pair for a service or a client."""
    if name.is_dir():
        raise typer.BadParameter(
            f"{name} is a directory; add a name, as in {name / 'service'}", param_hint="'NAME'"
        )
    from persist.clients.keygen import generate_key_pair

    public_path, secret_path = generate_key_pair(name)
    print_stdout(f"{public_path}: public; give it to the other side, for --allow or --service-key")
    print_stdout(f"{secret_path}: secret; keep it on this side, for --key")
