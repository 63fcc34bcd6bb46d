"""How often the first finding names the cause, and how often a healthy run gets a warning."""

import tensorlib
from benchmarks.faults.program import programs_of
from benchmarks.faults.recording import alarms, is_in_place, leads_with_a_cause, names_every_cause, record

SETS = {"tuned on": ("first", "second"), "kept aside": ("aside",)}


def measure(folder):
    for label, sets in SETS.items():
        programs, faulty, healthy = programs_of(*sets), {}, {}
        for program in programs:
            for bug in (True, False) if program.causes else (False,):
                recorded = record(program, folder / f"{program.name.replace('/', '.')}.{bug}", bug)
                (faulty if bug else healthy)[program] = tensorlib.check(tensorlib.open(recorded))
        named = [program for program, findings in faulty.items() if leads_with_a_cause(program, findings)]
        placed = [program for program in named if is_in_place(program, faulty[program][0])]
        pairs = [program for program in faulty if len(program.causes) > 1]
        both = [program for program in pairs if names_every_cause(program, faulty[program])]
        warned = [program for program, findings in healthy.items() if alarms(findings)]
        yield f"{label}: the first finding names the cause", f"{len(named)} of {len(faulty)}"
        yield f"{label}: and its layer and step", f"{len(placed)} of {len(named)}"
        yield f"{label}: both of two causes are named", f"{len(both)} of {len(pairs)}"
        yield f"{label}: a healthy run gets a warning", f"{len(warned)} of {len(healthy)}"
        for program in [other for other in faulty if other not in named]:
            yield f"  missed {program.name}", _first_alarm(faulty[program])
        for program in warned:
            yield f"  warned of {program.name}", _first_alarm(healthy[program])


def _first_alarm(findings):
    return next((f"{finding.rule}: {finding.message}" for finding in alarms(findings)), "no warning")
