from fedpipeline.cli.commands import main

main()
