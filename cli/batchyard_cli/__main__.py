from batchyard_cli.main import app

app(prog_name="batchyard")
