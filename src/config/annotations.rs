//! Tuning by pod annotations, since Knative lets nobody set the sidecar's flags or environment.

use std::{fs::File, io::Read, path::Path};

use clap::{Args, Command};

use super::flags::{SidecarTuning, one_line};

const PREFIX: &str = "anteroom/";
/// This annotation is for the admission policy that puts anteroom into the pod.
const OPT_IN: &str = "sidecar";
/// Kubernetes allows 256 KiB of annotations, and quoting can make them longer.
const MAX_BYTES: u64 = 2 * 1024 * 1024;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Annotations {
    /// Each a valid `--name=value`, with its name.
    pub flags: Vec<(String, String)>,
    pub warnings: Vec<String>,
}

/// The file exists only with anteroom's admission policy, or Knative's `queueproxy.mount-podinfo` feature.
pub fn read(path: &Path) -> Annotations {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Annotations { flags: Vec::new(), warnings: vec![format!("cannot read {}: {error}", path.display())] }
        }
        _ => parse(&String::from_utf8_lossy(&bytes)),
    }
}

/// kubelet writes one `key="value"` to a line, quoted as Go does.
pub fn parse(text: &str) -> Annotations {
    let mut annotations = Annotations::default();
    let ours = text.lines().filter_map(|line| line.trim().strip_prefix(PREFIX)?.split_once('='));
    for (name, value) in ours.filter(|(name, _)| *name != OPT_IN) {
        // For any value that a flag could take, Go's quoting is also JSON's.
        let value = serde_json::from_str::<String>(value).unwrap_or_else(|_| value.into());
        let flag = format!("--{name}={}", value.trim());
        let tuning =
            SidecarTuning::augment_args(Command::new("annotation")).no_binary_name(true).disable_help_flag(true);
        let fault = match tuning.try_get_matches_from([&flag]) {
            Ok(matches) if matches.args_present() => {
                annotations.flags.retain(|(earlier, _)| earlier != name);
                annotations.flags.push((name.into(), flag));
                continue;
            }
            Err(error) if error.kind() != clap::error::ErrorKind::UnknownArgument => one_line(&error),
            _ => "it names no tuning flag".into(),
        };
        annotations.warnings.push(format!("the annotation {PREFIX}{name:.100} is ignored: {fault:.300}"));
    }
    annotations
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_valid_tuning_is_taken() {
        let text = "anteroom/sidecar=\"true\"\nanteroom/queue-depth=\"5\"\r\nother/x=\"a\\nanteroom/concurrency=9\"\nanteroom/timeout=\"1m\\n\"\n\
                    anteroom/admin=\"0.0.0.0:1\"\nanteroom/probe-file=\"/etc/passwd\"\nanteroom/hold-limit=\"many\"\nanteroom/=\"\"";
        let Annotations { flags, warnings } = parse(text);
        assert_eq!(flags.iter().map(|(_, flag)| flag).collect::<Vec<_>>(), ["--queue-depth=5", "--timeout=1m"]);
        assert_eq!(warnings.len(), 4, "{warnings:?}");
        assert!(warnings[2].starts_with("the annotation anteroom/hold-limit is ignored: invalid value 'many'"));
    }
}
