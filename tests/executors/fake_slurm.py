"""Mock the SLURM command that this script is named after. The partition `full` starts no job.

squeue prints the file `queue`, to which sbatch appends. It fails while the file `squeue-fails` exists.
"""

import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

directory, command, arguments = Path(sys.argv[0]).parent, Path(sys.argv[0]).name, sys.argv[1:]
if command == "sbatch":
    script, job_id = Path(arguments[0]).read_text(), str(uuid.uuid4().int % 10**9)
    if "--partition=absent" in script:
        sys.exit("sbatch: error: invalid partition specified: absent")
    (script_path := directory / f"{job_id}.sh").write_text(script)
    (directory / "variables.json").write_text(json.dumps([name for name in os.environ if name.startswith("S")]))
    array = re.search(r"--array=0-(\d+)", script)
    for index in range(int(array[1]) + 1 if array else 1):
        variables = {"SLURM_JOB_ID": job_id}
        variables |= {"SLURM_ARRAY_JOB_ID": job_id, "SLURM_ARRAY_TASK_ID": str(index)} if array else {}
        with (directory / "queue").open("a") as queue, (directory / "output").open("a") as log:
            print(f"{job_id}_{index}" if array else job_id, "RUNNING", file=queue)
            if "--partition=full" not in script:
                subprocess.Popen(
                    ["bash", script_path], env=os.environ | variables, stdout=log, stderr=log, process_group=0
                )
    print(f"Submitted batch job {job_id}")
elif command == "srun":
    program = arguments[arguments.index("--error") + 2 :]
    os.execv(program[0], program)
elif command == "scancel":
    (directory / f"{arguments[0]}.cancelled").touch()
elif command == "sacct" or (directory / "squeue-fails").exists():
    sys.exit(f"{command}: error: Unable to contact the daemon")
else:
    print((directory / "queue").read_text())
