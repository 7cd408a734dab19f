from kernelproof.cli import main

main()
