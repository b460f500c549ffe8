//! The busy part of the host's processors.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
};

/// Fewer clock ticks than this give mostly noise.
const MIN_TICKS: u64 = 100;

#[derive(Default)]
pub struct Load {
    total: u64,
    idle: u64,
    latest: f32,
}

impl Load {
    /// Since the last measurement; at first, since boot.
    pub fn measure(&mut self) -> io::Result<f32> {
        let mut line = String::new();
        BufReader::new(File::open("/proc/stat")?).read_line(&mut line)?;
        Ok(self.update(&line))
    }

    fn update(&mut self, line: &str) -> f32 {
        // User, nice, system, idle, I/O wait, two kinds of interrupt, stolen.
        let ticks = || line.split_whitespace().skip(1).take(8).flat_map(str::parse::<u64>);
        let (total, idle): (u64, u64) = (ticks().sum(), ticks().skip(3).take(2).sum());
        if total >= self.total + MIN_TICKS {
            let idle_part = idle.saturating_sub(self.idle) as f32 / (total - self.total) as f32;
            *self = Self { total, idle, latest: (1.0 - idle_part).max(0.0) };
        }
        self.latest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_is_the_busy_part_of_the_latest_stretch() {
        let mut load = Load::default();
        assert_eq!(load.update("cpu  200 0 50 700 50 0 0 0 99 0"), 0.25);
        assert_eq!(load.update("cpu  210 0 50 700 50 0 0 0 99 0"), 0.25);
        assert_eq!(load.update("cpu  300 0 50 750 50 0 25 25 99 0"), 0.75);
    }
}
