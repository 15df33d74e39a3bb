from deadreckon.cli.main import main

main()
