//! Reading telemetry settings, with a warning in place of each error.

use crate::knative::Variables;

pub struct Reader<'a> {
    pub variables: &'a Variables,
    pub warnings: &'a mut Vec<String>,
}

impl Reader<'_> {
    pub fn or_ignored<T: Default>(&mut self, value: anyhow::Result<T>) -> T {
        value.map_err(|error| self.warnings.push(format!("{error:#}; it is ignored"))).unwrap_or_default()
    }

    pub fn or_off<T>(&mut self, what: &str, value: anyhow::Result<Option<T>>) -> Option<T> {
        value.map_err(|error| self.warnings.push(format!("{what} are off: {error:#}"))).unwrap_or_default()
    }

    pub fn parse<T: std::str::FromStr<Err: std::fmt::Display>>(&mut self, name: &str) -> Option<T> {
        self.or_ignored(self.variables.parse(name))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.or_ignored(self.variables.flag(name))
    }

    pub fn warn_of_profiling(&mut self, setting: &str) {
        self.warnings.push(format!("{setting} is enabled, but anteroom has no pprof port"));
    }
}
