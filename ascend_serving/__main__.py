import sys

from ascend_serving.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
