from curator_cluster.cli import main

if __name__ == "__main__":
    main(prog_name="curator-cluster")
