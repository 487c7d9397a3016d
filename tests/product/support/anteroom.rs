use std::{
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;
use tokio::task::JoinHandle;

use super::{Body, Client, Got, Raw, Version, free_port, get, kill, until};

pub fn binary() -> PathBuf {
    std::env::var_os("TEST_BINARY").map_or(env!("CARGO_BIN_EXE_anteroom").into(), PathBuf::from)
}

/// Whether the binary has the code for macOS, which sees less of other processes.
pub fn is_portable() -> bool {
    cfg!(any(feature = "portable", not(target_os = "linux"))) || std::env::var_os("TEST_BINARY_IS_PORTABLE").is_some()
}

pub fn test_app() -> String {
    let path = Path::new(env!("CARGO_BIN_EXE_anteroom")).with_file_name("examples/test-app");
    assert!(path.exists(), "the test app is not built; run `cargo build --example test-app`");
    path.to_str().unwrap().into()
}

fn command_in(folder: &TempDir, program: PathBuf) -> Command {
    let mut command = Command::new(program);
    command.current_dir(folder).stdin(Stdio::null());
    command.stdout(File::create(folder.path().join("stdout.log")).unwrap());
    command.stderr(File::create(folder.path().join("stderr.log")).unwrap());
    command
}

/// An anteroom that has not been started yet. Its folder is also the app's.
pub struct Setup {
    pub command: Command,
    pub folder: TempDir,
    address: SocketAddr,
    admin: SocketAddr,
}

impl Setup {
    fn new(mode: &str, address: SocketAddr, flags: &str) -> Self {
        let (folder, admin) = (TempDir::new().unwrap(), SocketAddr::from((Ipv4Addr::LOCALHOST, free_port())));
        let mut command = command_in(&folder, binary());
        command.arg(mode).args(flags.split_whitespace());
        command.env("ANTEROOM_LISTEN", address.to_string()).env("ANTEROOM_ADMIN", admin.to_string());
        command.env("XDG_RUNTIME_DIR", folder.path()).env("XDG_STATE_HOME", folder.path());
        command.env("ANTEROOM_TERMINATION_LOG", "termination").env_remove("KUBERNETES_SERVICE_HOST");
        command.env_remove("STATE_DIRECTORY").env_remove("SYSTEMD_EXEC_PID");
        Self { command, folder, address, admin }
    }

    pub fn run(flags: &str) -> Self {
        Self::new("run", (Ipv4Addr::LOCALHOST, free_port()).into(), flags)
    }

    pub fn upstream(port: u16, flags: &str) -> Self {
        Self::run(&format!("--upstream {port} {flags}"))
    }

    pub fn app(flags: &str, script: &str) -> Self {
        Self::run(flags).file("script", script).args(&["--", &test_app()])
    }

    /// With the releases `one` and `two`, `bad`, which crashes, and `broken`, which answers 500. `current` names the first.
    pub fn releases(flags: &str) -> Self {
        let setup = Self::run(flags).file("one/script", "ok one").file("two/script", "ok two");
        let setup = setup.file("bad/script", "crash").file("broken/script", "broken broken");
        setup.link("current", "one").args(&["--", &test_app()])
    }

    pub fn shell(flags: &str, script: &str) -> Self {
        Self::run(flags).args(&["--", "sh", "-c", script]).env("APP", &test_app())
    }

    /// With the environment of a default Knative install. Its ports are fixed, so it gets an address of its own.
    pub fn sidecar(app_port: u16, flags: &str) -> Self {
        let [high, low] = free_port().to_be_bytes();
        let mut setup = Self::new("sidecar", (Ipv4Addr::new(127, 1, high, low), 8012).into(), flags);
        setup.command.envs([
            ("SERVING_NAMESPACE", "default"),
            ("SERVING_CONFIGURATION", "hello"),
            ("SERVING_REVISION", "hello-00001"),
            ("SERVING_POD", "hello-pod"),
            ("SERVING_POD_IP", "10.244.0.16"),
            ("SERVING_LOGGING_CONFIG", ""),
            ("SERVING_LOGGING_LEVEL", ""),
            ("QUEUE_SERVING_PORT", "8012"),
            ("QUEUE_SERVING_TLS_PORT", "8112"),
            ("CONTAINER_CONCURRENCY", "0"),
            ("REVISION_TIMEOUT_SECONDS", "300"),
            ("ANTEROOM_ANNOTATIONS_FILE", "annotations"),
            ("ANTEROOM_SERVICE_ACCOUNT_DIR", "."),
        ]);
        let probe = format!(r#"{{"tcpSocket":{{"port":{app_port},"host":"127.0.0.1"}},"successThreshold":1}}"#);
        setup.env("USER_PORT", &app_port.to_string()).env("SERVING_READINESS_PROBE", &probe)
    }

    pub fn args(mut self, arguments: &[&str]) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn file(self, name: &str, content: &str) -> Self {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    pub fn link(self, name: &str, target: &str) -> Self {
        std::os::unix::fs::symlink(target, self.folder.path().join(name)).unwrap();
        self
    }

    /// With its temporary files in the build folder, which is on a disk. The system's folder may be memory.
    pub fn temporary_files(self) -> Self {
        self.env("TMPDIR", env!("CARGO_TARGET_TMPDIR"))
    }

    /// With its temporary files on a file system of 2 MiB, which only it can see. Where nobody may mount one, as in
    /// Docker, it gets a folder that takes no file at all.
    pub fn on_a_small_disk(self) -> Self {
        let own_mounts = ["--mount", "--map-root-user"];
        let trial = Command::new("unshare").args(own_mounts).args(["mount", "-t", "tmpfs", "small", "/mnt"]).output();
        if !trial.unwrap().status.success() {
            return self.env("TMPDIR", "/proc");
        }
        let mount = r#"mkdir -p small && mount -t tmpfs -o size=2m small small && TMPDIR=$PWD/small exec "$0" "$@""#;
        self.through("unshare", &[&own_mounts[..], &["sh", "-c", mount]].concat())
    }

    /// The same command, started by a program that changes its own process and then becomes anteroom.
    pub fn through(mut self, launcher: &str, options: &[&str]) -> Self {
        let mut command = command_in(&self.folder, launcher.into());
        command.args(options).arg(self.command.get_program()).args(self.command.get_args());
        for (name, value) in self.command.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        self.command = command;
        self
    }

    pub fn spawn(mut self) -> Anteroom {
        let Self { folder, address, admin, .. } = self;
        Anteroom { child: self.command.spawn().unwrap(), command: self.command, folder, address, admin }
    }

    pub async fn start(self) -> Anteroom {
        let mut anteroom = self.spawn();
        anteroom.until_listening().await;
        anteroom
    }

    pub async fn ready(self) -> Anteroom {
        let anteroom = self.start().await;
        anteroom.until_condition("Ready", "True").await;
        anteroom
    }
}

pub struct Anteroom {
    child: Child,
    /// For the next start.
    pub command: Command,
    pub folder: TempDir,
    pub address: SocketAddr,
    pub admin: SocketAddr,
}

impl Anteroom {
    async fn until_listening(&mut self) {
        until("the admin port", async || {
            assert_eq!(self.child.try_wait().unwrap(), None, "anteroom has exited");
            tokio::net::TcpStream::connect(self.admin).await.is_ok()
        })
        .await;
    }

    /// Ends it with this signal, and waits for its app to go too.
    pub async fn end(&mut self, signal: Signal) {
        let children = self.children();
        self.signal(signal);
        self.exit_code().await;
        until("its children to go", async || children.iter().all(|pid| super::has_ended(pid))).await;
    }

    /// After its end. The log goes on where it was.
    pub fn spawn_again(&mut self) {
        self.child = self.command.spawn().unwrap();
    }

    pub async fn start_again(&mut self) {
        self.spawn_again();
        self.until_listening().await;
        self.until_condition("Ready", "True").await;
    }

    pub async fn restart(&mut self, signal: Signal) {
        self.end(signal).await;
        self.start_again().await;
    }

    /// Makes the symlink `current` name this folder.
    pub fn switch(&self, release: &str) {
        fs::remove_file(self.folder.path().join("current")).unwrap();
        std::os::unix::fs::symlink(release, self.folder.path().join("current")).unwrap();
    }

    /// The name of the test app that answers.
    pub async fn serving(&self) -> String {
        self.get("/").await.text().split(' ').next().unwrap().into()
    }

    pub async fn revision(&self, number: usize) -> Value {
        let revisions = self.status().await["revisions"].take();
        revisions
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == format!("{number:05}"))
            .cloned()
            .unwrap_or_default()
    }

    /// As `traffic` prints it, without the zeros.
    pub async fn traffic(&self) -> String {
        self.succeed("traffic").await.trim().replace("0000", "")
    }

    pub async fn until_traffic(&self, expected: &str) {
        until(expected, async || self.traffic().await == expected).await;
    }

    /// Runs a command that has to fail with these words.
    pub async fn fail(&self, arguments: &str, words: &str) {
        let (code, printed) = self.command(arguments).await.unwrap();
        assert!(code != 0 && printed.contains(words), "{arguments}: {code}: {printed}");
    }

    /// Starts a command whose output goes to the file `printed`.
    pub fn launch(&self, arguments: &[&str]) -> tokio::process::Child {
        let (mut command, printed) = (self.client_command(), File::create(self.folder.path().join("printed")).unwrap());
        command.args(arguments).stdout(printed.try_clone().unwrap()).stderr(printed).kill_on_drop(true).spawn().unwrap()
    }

    pub async fn until_printed(&self, text: &str) {
        until(text, async || self.read("printed").contains(text)).await;
    }

    pub fn client_command(&self) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(binary());
        command.env("ANTEROOM_ADMIN", self.admin.to_string()).current_dir(&self.folder);
        command
    }

    pub fn pid(&self) -> String {
        self.child.id().to_string()
    }

    pub fn signal(&self, signal: Signal) {
        kill(&self.pid(), signal);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        until("anteroom to exit", async || !self.is_running()).await;
        self.child.wait().unwrap().code()
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join(name)).unwrap_or_default()).into()
    }

    /// All at once, as an editor saves.
    pub fn write(&self, name: &str, content: &str) {
        let draft = self.folder.path().join("draft.tmp");
        fs::write(&draft, content).unwrap();
        fs::rename(draft, self.folder.path().join(name)).unwrap();
    }

    pub fn log(&self) -> String {
        self.read("stderr.log")
    }

    pub async fn until_logged(&self, text: &str) {
        until(text, async || self.log().contains(text)).await;
    }

    /// The test app's ledger entries of one kind, without the word that marks them.
    pub fn ledger(&self, kind: &str) -> Vec<String> {
        self.read("ledger").lines().filter_map(|line| Some(line.strip_prefix(kind)?.trim().into())).collect()
    }

    pub fn port(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.address.ip(), port)
    }

    /// On a new connection, and without waiting for it to be awaited.
    pub fn send(&self, version: Version, request: http::Request<Body>) -> JoinHandle<Got> {
        let address = self.address;
        tokio::spawn(async move { Client::connect(address, version).await.fetch(request).await })
    }

    pub fn begin(&self, path: &str) -> JoinHandle<Got> {
        self.send(Version::HTTP_11, get(path, &[]))
    }

    pub async fn get(&self, path: &str) -> Got {
        self.begin(path).await.unwrap()
    }

    pub async fn client(&self, version: Version) -> Client {
        Client::connect(self.address, version).await
    }

    pub async fn raw(&self, bytes: &str) -> Raw {
        let mut raw = Raw::connect(self.address).await;
        raw.write(bytes).await;
        raw
    }

    pub async fn ask_admin(&self, request: http::Request<Body>) -> Got {
        Client::connect(self.admin, Version::HTTP_11).await.fetch(request).await
    }

    pub async fn status(&self) -> Value {
        serde_json::from_slice(&self.ask_admin(get("/status", &[])).await.bytes).unwrap()
    }

    pub async fn condition(&self, name: &str) -> Value {
        self.status().await["conditions"].as_array().unwrap().iter().find(|it| it["type"] == name).unwrap().clone()
    }

    /// Waits for a status or a reason, and returns the message.
    pub async fn until_condition(&self, name: &str, wanted: &str) -> String {
        let mut seen = Value::Null;
        until(&format!("{name} to be {wanted}"), async || {
            seen = self.condition(name).await;
            seen["status"] == wanted || seen["reason"] == wanted
        })
        .await;
        seen["message"].as_str().unwrap_or_default().into()
    }

    /// The sum of the series that start with this, less the `anteroom_`.
    pub async fn metric(&self, series: &str) -> f64 {
        let (text, prefix) = (self.ask_admin(get("/metrics", &[])).await.text(), format!("anteroom_{series}"));
        let values = text
            .lines()
            .filter(|line| line.starts_with(&prefix))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>());
        values.map(Result::unwrap).reduce(|a, b| a + b).unwrap_or_else(|| panic!("no series {prefix}"))
    }

    pub async fn until_metric(&self, series: &str, wanted: usize) {
        until(&format!("{series} to be {wanted}"), async || self.metric(series).await == wanted as f64).await;
    }

    /// Runs a command such as `status` or `deploy` against it, in its folder, and gives the exit code and all output.
    pub fn command(&self, arguments: &str) -> JoinHandle<(i32, String)> {
        let mut command = self.client_command();
        command.args(arguments.split(' '));
        tokio::spawn(super::finish(command))
    }

    /// The same for a command that has to succeed.
    pub async fn succeed(&self, arguments: &str) -> String {
        let (code, printed) = self.command(arguments).await.unwrap();
        assert_eq!(code, 0, "{arguments}: {printed}");
        printed
    }

    /// The processes of the test app that have not been reaped.
    pub fn apps(&self) -> Vec<String> {
        self.ledger("start").into_iter().filter(|pid| super::is_alive(pid)).collect()
    }

    pub fn children(&self) -> Vec<String> {
        let listed = Command::new("pgrep").args(["-P", &self.pid()]).output().unwrap().stdout;
        String::from_utf8(listed).unwrap().lines().map(String::from).collect()
    }

    #[cfg(target_os = "linux")]
    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    #[cfg(target_os = "linux")]
    pub fn heap_kib(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok()).unwrap()
    }
}

impl Drop for Anteroom {
    fn drop(&mut self) {
        if self.is_running() {
            // Two signals make it kill the app's processes and exit at once.
            self.signal(Signal::TERM);
            self.signal(Signal::INT);
            let _ = self.child.wait();
        }
        let log = self.log();
        if std::thread::panicking() {
            eprintln!("anteroom's log ends with:\n{}", &log[log.ceil_char_boundary(log.len().saturating_sub(3000))..]);
        } else {
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}
