from retro.cli.main import main

main()
