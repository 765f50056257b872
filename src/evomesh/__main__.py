from evomesh.cli.main import main

main()
