from sb3_signrl.cli import main

if __name__ == "__main__":
    main()
