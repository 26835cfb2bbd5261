"""The `nnkiln` command. `calls` does the work, `views` prints it, and `app` joins the two."""


def main() -> None:
    from .app import app  # here, so that the Python calls do without Typer and Rich

    app(prog_name="nnkiln")
