from graphq.cli import main

main()
