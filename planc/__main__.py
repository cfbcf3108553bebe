from planc.cli import start

raise SystemExit(start())
