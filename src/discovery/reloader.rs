//! Recognising a dev server that reloads itself, by its command line.

use crate::platform::Process;

/// A program, and an argument that makes it reload. The empty one stands for "always".
const RELOADERS: &[(&str, &[&str])] = &[
    ("vite", &[""]),
    ("nodemon", &[""]),
    ("ts-node-dev", &[""]),
    ("webpack-dev-server", &[""]),
    ("cargo-watch", &[""]),
    ("watchexec", &[""]),
    ("air", &[""]),
    ("next", &["dev"]),
    ("nuxt", &["dev"]),
    ("astro", &["dev"]),
    ("fastapi", &["dev"]),
    ("webpack", &["serve"]),
    ("ng", &["serve"]),
    ("tsx", &["watch"]),
    ("node", &["--watch", "--watch-path"]),
    ("deno", &["--watch"]),
    ("bun", &["--watch", "--hot"]),
    ("uvicorn", &["--reload"]),
    ("hypercorn", &["--reload"]),
    ("gunicorn", &["--reload"]),
    ("flask", &["--debug", "--reload"]),
    ("manage.py", &["runserver"]),
    ("django", &["runserver"]),
    ("django-admin", &["runserver"]),
];
const NOT_RELOADING: &[&str] = &["--noreload", "--no-reload", "preview", "build"];

/// The name of the reloader among these processes, if there is one.
pub fn among(processes: &[Process]) -> Option<&'static str> {
    processes.iter().find_map(|process| recognise(&process.arguments()))
}

/// A second copy in the same folder passes its probe, and only then finds the lock and exits.
pub fn locks_its_folder(name: &str) -> bool {
    name == "next"
}

fn recognise(arguments: &[String]) -> Option<&'static str> {
    let words: Vec<&str> = arguments.iter().filter_map(|argument| argument.split('=').next()).collect();
    if words.iter().any(|word| NOT_RELOADING.contains(word)) {
        return None;
    }
    // The program may stand behind an interpreter, as in `python -m flask`.
    let stems = words.iter().take(3).filter_map(|word| std::path::Path::new(word).file_name()?.to_str());
    let stems = stems.map(|name| name.trim_end_matches(".js"));
    stems.flat_map(|stem| RELOADERS.iter().filter(move |(name, _)| *name == stem)).find_map(|(name, switches)| {
        switches.iter().any(|switch| switch.is_empty() || words.contains(switch)).then_some(*name)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reloading_invocation_is_recognised() {
        for (command, expected) in [
            ("node /app/node_modules/.bin/vite", Some("vite")),
            ("node --watch server.js", Some("node")),
            ("python3 -m flask run --debug", Some("flask")),
            ("python manage.py runserver", Some("manage.py")),
            ("python manage.py runserver --noreload", None),
            ("node /app/node_modules/.bin/vite preview", None),
            ("node server.js", None),
            ("gunicorn app:app", None),
        ] {
            assert_eq!(recognise(&command.split(' ').map(String::from).collect::<Vec<_>>()), expected, "{command}");
        }
    }
}
