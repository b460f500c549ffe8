//! Runs tests on Debian's kernels, each in an emulated machine that has no network card.
//!
//! They are older than most developers' kernels, and have every tunnel, VLANs and bonds.

mod image;
mod kernel;

use std::{
    env::{self, consts::ARCH},
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

pub use self::kernel::KEYRING;
use self::kernel::Kernel;
use crate::shell::{cargo, command, printed_by, say, target_dir};

/// The test program that only the guests run.
pub const GUESTS_ONLY: &str = "kernels";

/// `kernels` comes last, because the modules that it loads add devices to every namespace.
const SUITES: &[Suite] = &[
    // Left out: what needs tshark or a second CPU, what loads the program again for other
    // table sizes or settings, at seconds a load, and the largest config.
    Suite {
        program: "packets",
        selections: &[
            "--skip tshark:: --skip half_written --skip stated_limits --skip generations:: \
             --skip a_newcomer_starts --skip a_new_flow_evicts --skip idle_flows \
             --skip ports_run_out --skip slot_cache:: --skip near_counters",
            "generations::a_restart",
        ],
    },
    Suite { program: "agent", selections: &["unwrap::", "hand_off::"] },
    Suite { program: GUESTS_ONLY, selections: &[""] },
];
/// A guest that prints nothing for this long has hung. One that is merely slow goes on.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
const ALL_PASSED: &str = "every test in this guest passed";

/// A program in tests/tests. Each selection is arguments for it, and must match some test.
struct Suite {
    program: &'static str,
    selections: &'static [&'static str],
}

/// A test program, and the tests to run from it.
struct Batch {
    program: PathBuf,
    tests: Vec<String>,
}

/// With a filter, runs only the tests whose names hold it.
pub fn run_tests(filter: Option<&str>) -> Result<()> {
    let mut batches =
        SUITES.iter().map(|suite| suite.select(filter)).collect::<Result<Vec<_>>>()?;
    batches.retain(|batch| !batch.tests.is_empty());
    let count: usize = batches.iter().map(|batch| batch.tests.len()).sum();
    if count == 0 {
        return Ok(());
    }
    ensure!(ARCH == "x86_64", "the guests run this machine's programs, so it must be x86-64");

    let product = env::current_exe()?.with_file_name("lab-lodestone");
    let folder = target_dir()?.join("vm");
    let kernels = kernel::fetch_all(&folder)?;
    let programs = batches.iter().map(|batch| batch.program.as_path()).chain([product.as_path()]);
    let image = image::build(&folder, programs, &script(&batches))?;

    say(&format!("Running {count} tests on each of Debian's kernels, in QEMU"));
    let failed = thread::scope(|scope| {
        let guests: Vec<_> = kernels.iter().map(|it| scope.spawn(|| boot(it, &image))).collect();
        let results = guests.into_iter().map(|guest| guest.join().expect("no guest panics"));
        results.filter_map(Result::err).inspect(|error| eprintln!("{error:#}")).count()
    });
    ensure!(failed == 0, "the tests failed on {failed} of Debian's kernels");
    Ok(())
}

impl Suite {
    fn select(&self, filter: Option<&str>) -> Result<Batch> {
        let program = self.build()?;
        let mut tests = Vec::new();
        for selection in self.selections {
            let list = printed_by(
                Command::new(&program).arg("--list").args(selection.split_whitespace()),
            )?;
            let before = tests.len();
            tests.extend(list.lines().filter_map(|it| it.strip_suffix(": test")).map(String::from));
            ensure!(tests.len() > before, "no test in {} matches `{selection}`", self.program);
        }
        tests.retain(|name| name.contains(filter.unwrap_or_default()));
        Ok(Batch { program, tests })
    }

    fn build(&self) -> Result<PathBuf> {
        let mut build = cargo("test --workspace --no-run --message-format=json-render-diagnostics");
        build.args(["--quiet", "--test", self.program]).stderr(Stdio::inherit());
        let messages = printed_by(&mut build)?;
        let paths = messages.split("\"executable\":\"").filter_map(|rest| rest.split('"').next());
        let marker = format!("/deps/{}-", self.program);
        let path = paths.filter(|path| path.contains(&marker)).last();
        Ok(path.with_context(|| format!("cargo built no test program {}", self.program))?.into())
    }
}

/// What a guest does once it has booted.
fn script(batches: &[Batch]) -> String {
    let mut script = String::from("export LAB_EMULATED=1\nuname -r\nfailed=\n");
    for Batch { program, tests } in batches {
        let program = program.file_name().unwrap_or_default().display();
        let options = "--test-threads=1 --color=never --exact";
        script += &format!("{program} {options} {} || failed=yes\n", tests.join(" "));
    }
    script + &format!("[ -n \"$failed\" ] || echo '{ALL_PASSED}'\n")
}

fn boot(kernel: &Kernel, image: &Path) -> Result<()> {
    // A kernel's warning ends the guest, and so fails the run. The rest spares the emulator.
    const BOOT_OPTIONS: &str = "console=ttyS0 quiet panic=-1 oops=panic panic_on_warn=1 \
                                no_timer_check mitigations=off nokaslr norandmaps init_on_alloc=0";
    let start = Instant::now();
    let [initramfs, log] = ["initramfs", "log"].map(|name| kernel.folder.join(name));
    image::join(&[image, &kernel.modules()], &initramfs)?;
    let output = File::create(&log)?;
    let mut guest = command(
        "qemu-system-x86_64 -accel tcg -cpu qemu64,+rdrand -m 2G \
         -nodefaults -nic none -display none -serial stdio -no-reboot",
    )
    .args(["-append", BOOT_OPTIONS, "-kernel"])
    .arg(kernel.image())
    .arg("-initrd")
    .arg(&initramfs)
    .stdin(Stdio::null())
    .stdout(output.try_clone()?)
    .stderr(output)
    .spawn()
    .context("cannot start QEMU")?;
    let has_ended = wait_while_it_prints(&mut guest, &log)?;
    fs::remove_file(initramfs)?;

    let text = String::from_utf8_lossy(&fs::read(&log)?).replace('\r', "");
    let (series, seconds) = (kernel.series, start.elapsed().as_secs());
    ensure!(
        has_ended && text.lines().any(|line| line == ALL_PASSED),
        "--- Linux {series}\n{text}--- Linux {series} {} after {seconds} s; this log is {}",
        if has_ended { "failed" } else { "hung, and was stopped" },
        log.display()
    );
    say(&format!("Linux {series} passed in {seconds} s; its log is {}", log.display()));
    Ok(())
}

/// False if the guest fell silent, and was killed.
fn wait_while_it_prints(guest: &mut Child, log: &Path) -> Result<bool> {
    let (mut length, mut last_printed) = (0, Instant::now());
    while guest.try_wait()?.is_none() {
        let new_length = fs::metadata(log)?.len();
        if new_length != length {
            (length, last_printed) = (new_length, Instant::now());
        } else if last_printed.elapsed() > LONGEST_SILENCE {
            guest.kill()?;
            guest.wait()?;
            return Ok(false);
        }
        thread::sleep(Duration::from_millis(200));
    }
    Ok(true)
}
