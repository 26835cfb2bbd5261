"""The `nnkiln` command. `app` parses the options and makes one call, and `views` prints it."""


def main() -> None:
    from .app import app  # here, so that the Python calls do without Typer and Rich

    app(prog_name="nnkiln")
