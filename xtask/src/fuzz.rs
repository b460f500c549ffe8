//! `cargo xtask fuzz`.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};

use crate::shell::{cargo, printed_by, run, say};

const UNIT_TESTS: &str = "test --workspace --lib --quiet";

/// Plays the `fuzz_*` tests with one seed after another, until one fails or the time is up.
pub fn run_for(time: Duration, first_seed: Option<u64>, name: &str) -> Result<()> {
    say("Building the unit tests");
    run(cargo(UNIT_TESTS).arg("--no-run"))?;
    let filter = format!("fuzz_{name}");
    let list = printed_by(cargo(UNIT_TESTS).args(["--", "--list", &filter]))?;
    let targets = list.lines().filter(|line| line.ends_with(": test")).count();
    ensure!(targets > 0, "no test's name holds `{filter}`");

    let first = first_seed.unwrap_or(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs());
    let (began, mut seed) = (Instant::now(), first);
    say(&format!("Fuzzing {targets} targets for {} s, from seed {first}", time.as_secs()));
    while seed == first || began.elapsed() < time {
        printed_by(cargo(UNIT_TESTS).arg(&filter).env("PROPTEST_RNG_SEED", seed.to_string()))
            .with_context(|| format!("`cargo xtask fuzz --seed {seed}` finds a fault"))?;
        seed = seed.wrapping_add(1);
    }
    say(&format!("{} seeds found no fault", seed.wrapping_sub(first)));
    Ok(())
}
