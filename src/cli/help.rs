//! The parts of `--help` that clap cannot take from a flag's comment: examples, and defaults that differ by mode.

use clap::Command;

/// A flag, its default in `run`, and its default in `sidecar`.
const DEFAULTS: &[(&str, &str, &str)] = &[
    ("probe", "accept", "SERVING_READINESS_PROBE"),
    ("concurrency", "0", "CONTAINER_CONCURRENCY"),
    ("hold_timeout", "60s", "15s for each outage"),
    ("hold_limit", "10000", "concurrency + queue depth, or 1000"),
    ("timeout", "off", "the Revision's"),
    ("response_start_timeout", "off", "the Revision's"),
    ("idle_timeout", "off", "the Revision's"),
    ("buffer", "all", "small"),
    ("drain_quiet_period", "0", "30s"),
    ("drain_timeout", "5m", "the Revision's timeout"),
    ("log_format", "text", "json"),
    ("log_level", "info", "Knative's"),
];

const EXAMPLES: &[(&str, &[&str])] = &[
    (
        "run",
        &[
            "anteroom run -- npm run dev",
            "anteroom run --watch . -- uvicorn app:app --port '$PORT'",
            "anteroom run --then 'npx playwright test' -- npm start",
            "anteroom run --upstream 3000 --concurrency 4",
        ],
    ),
    ("sidecar", &["anteroom sidecar    # the command of the image; Knative sets its variables"]),
    ("status", &["anteroom status", "anteroom status --wait 30s && ./smoke-test"]),
    (
        "deploy",
        &[
            "git pull && anteroom deploy",
            "anteroom deploy --dir /srv/app/releases/42 --env-file /srv/app/env",
            "anteroom deploy --env WORKERS=4 -- gunicorn app:app",
            "anteroom deploy --before './manage.py migrate' --canary 10,50",
        ],
    ),
    ("traffic", &["anteroom traffic", "anteroom deploy --no-traffic && anteroom traffic 5=10"]),
    ("retire", &["anteroom retire 5"]),
    ("logs", &["anteroom logs --follow", "anteroom logs 5 --crash"]),
    ("rollback", &["anteroom rollback", "anteroom rollback 00003"]),
    ("stop", &["anteroom stop", "anteroom stop --admin 8023"]),
    ("list", &["anteroom list"]),
    ("completions", &["anteroom completions bash >> ~/.bashrc"]),
    ("man", &["anteroom man > anteroom.1 && man ./anteroom.1"]),
];

pub fn complete(command: Command) -> Command {
    command.mut_subcommands(|subcommand| {
        let name = subcommand.get_name().to_owned();
        let examples = EXAMPLES.iter().filter(|(of, _)| *of == name).flat_map(|(_, examples)| *examples);
        let examples: String = examples.map(|example| format!("\n  {example}")).collect();
        subcommand.after_help(format!("Examples:{examples}")).mut_args(|argument| {
            let Some((_, run, sidecar)) = DEFAULTS.iter().find(|(id, ..)| argument.get_id() == id) else {
                return argument;
            };
            let text = argument.get_help().map(ToString::to_string).unwrap_or_default();
            argument.help(format!("{text} [default: {}]", if name == "run" { run } else { sidecar }))
        })
    })
}
