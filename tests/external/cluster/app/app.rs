//! The app of the cluster suite, and the client that calls it from inside the cluster.
//!
//! With no arguments it serves on `$PORT`, or at `$LISTEN`, and takes the test's orders on `$CONTROL_PORT`, past the proxy.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::{self, Command},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

/// Outlives the container. While it exists, a new process does not listen, so a test can study an outage at leisure.
const STAY_DOWN: &str = "/state/stay-down";
/// One dot for each start of the container.
const STARTS: &str = "/state/starts";
/// Ends a load or a poll whose test has gone away.
const CLIENT_LIFE: Duration = Duration::from_secs(180);

/// How many more requests are swallowed before the app crashes with them.
static TO_SWALLOW: Mutex<usize> = Mutex::new(0);

fn main() -> io::Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => serve()?,
        ["idle" | "orphan"] => forever(),
        ["call", address, path] => println!("{}", call(&mut None, address, "POST", path, false)),
        ["load", address, workers] => load(address, workers.parse().expect("a number of workers")),
        ["poll", address, path, text] => poll(address, path, text),
        // Leaves a child behind, which PID 1 inherits.
        ["abandon"] => drop(Command::new("/app").arg("orphan").spawn()?),
        ["processes"] => processes()?,
        ["read", path] => print!("{}", fs::read_to_string(path).unwrap_or_default()),
        ["kill", pid] => kill(pid.parse().expect("a process id")),
        _ => panic!("unknown command {arguments:?}"),
    }
    Ok(())
}

fn forever() -> ! {
    loop {
        thread::park();
    }
}

fn crash(code: i32) -> ! {
    eprintln!("fatal: lost the database connection");
    process::exit(code)
}

fn kill(pid: i32) {
    unsafe extern "C" {
        safe fn kill(pid: i32, signal: i32) -> i32;
    }
    assert_eq!(kill(pid, 9), 0);
}

fn listen(variable: &str, default: &str) -> io::Result<TcpListener> {
    TcpListener::bind(format!("0.0.0.0:{}", env::var(variable).unwrap_or(default.into())))
}

fn serve() -> io::Result<()> {
    exit_on_sigterm();
    if let Ok(complaint) = env::var("FAIL_AT_START") {
        eprintln!("{complaint}");
        process::exit(1);
    }
    if let Ok(starts) = env::var("FAIL_FIRST_STARTS") {
        let so_far = fs::read_to_string(STARTS).unwrap_or_default();
        fs::write(STARTS, format!("{so_far}."))?;
        if so_far.len() < starts.parse().expect("a number of starts") {
            // A real log differs from one crash to the next, if only by its times.
            eprintln!("start {}", so_far.len() + 1);
            crash(1);
        }
    }
    let control = listen("CONTROL_PORT", "9000")?;
    thread::spawn(move || accept(control, obey));
    // Stands in for an API server that never answers: the kernel accepts, and nothing reads.
    let _silent = env::var("SILENT_PORT").is_ok().then(|| listen("SILENT_PORT", "")).transpose()?;
    while Path::new(STAY_DOWN).exists() {
        thread::sleep(Duration::from_millis(10));
    }
    let listener = match env::var("LISTEN") {
        Ok(address) => TcpListener::bind(address)?,
        Err(_) => listen("PORT", "8080")?,
    };
    println!("listening");
    accept(listener, answer);
    Ok(())
}

/// PID 1 ignores a signal that it has no handler for. Leaving at once makes a signal that comes too early cost requests.
fn exit_on_sigterm() {
    unsafe extern "C" {
        safe fn signal(signal: i32, handler: extern "C" fn(i32)) -> usize;
        safe fn _exit(code: i32) -> !;
    }
    extern "C" fn leave(signal: i32) {
        _exit(128 + signal)
    }
    signal(15, leave);
}

fn accept(listener: TcpListener, handler: fn(&str) -> String) {
    for stream in listener.incoming().flatten() {
        thread::spawn(move || -> io::Result<()> {
            let mut stream = BufReader::new(stream);
            loop {
                let head = read_head(&mut stream)?;
                let path = head[0].split(' ').nth(1).unwrap_or("/");
                let (status, body) = match path {
                    "/hang" => forever(),
                    "/missing" => ("404 Not Found", "password=hunter2".into()),
                    _ => ("200 OK", handler(path)),
                };
                let response = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
                stream.get_mut().write_all(response.as_bytes())?;
            }
        });
    }
}

fn answer(path: &str) -> String {
    let mut to_swallow = TO_SWALLOW.lock().unwrap();
    if *to_swallow > 0 {
        println!("swallowed {path}");
        *to_swallow -= 1;
        if *to_swallow == 0 {
            crash(1);
        }
        drop(to_swallow);
        forever();
    }
    drop(to_swallow);
    println!("served {path}");
    // Long enough that some request is in flight at any moment of a load.
    thread::sleep(Duration::from_millis(20));
    env::var("HOSTNAME").unwrap_or_default()
}

fn obey(path: &str) -> String {
    // The order is answered before it takes the process down.
    let soon = |action: Box<dyn FnOnce() + Send>| {
        thread::spawn(|| {
            thread::sleep(Duration::from_millis(50));
            action();
        });
    };
    match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["stay-down"] => fs::write(STAY_DOWN, "").expect("a volume at /state"),
        ["come-back"] => fs::remove_file(STAY_DOWN).expect("an earlier stay-down"),
        ["exit", code] => {
            let code = code.parse().expect("an exit code");
            soon(Box::new(move || crash(code)));
        }
        ["exhaust-memory"] => soon(Box::new(|| {
            println!("allocating");
            // Bounded, in case the container has no limit.
            std::hint::black_box(vec![1u8; 512 << 20]);
        })),
        ["crash-with", count] => *TO_SWALLOW.lock().unwrap() = count.parse().expect("a number of requests"),
        ["abandon"] => drop(Command::new("/app").arg("abandon").status()),
        _ => return format!("unknown order {path}"),
    }
    "done".into()
}

/// One line for each process: id, parent, state, user, command.
fn processes() -> io::Result<()> {
    for entry in fs::read_dir("/proc")?.flatten() {
        let Ok(pid) = entry.file_name().to_string_lossy().parse::<u32>() else { continue };
        let Ok(status) = fs::read_to_string(entry.path().join("status")) else { continue };
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        let command = fs::read_to_string(entry.path().join("cmdline")).unwrap_or_default().replace('\0', " ");
        let fields = ["PPid:", "State:", "Uid:"].map(|name| field(name).unwrap_or("0"));
        println!("{pid} {} {command}", fields.join(" "));
    }
    Ok(())
}

fn read_head(stream: &mut BufReader<TcpStream>) -> io::Result<Vec<String>> {
    let mut head = Vec::new();
    for line in stream.lines() {
        match line? {
            line if line.is_empty() && !head.is_empty() => return Ok(head),
            line => head.push(line),
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}

type Connection = Option<BufReader<TcpStream>>;

/// Path, status, `Proxy-Status` and body on one line, between tabs. Status 0 is no answer. Nothing is ever retried.
fn call(connection: &mut Connection, address: &str, method: &str, path: &str, keep_alive: bool) -> String {
    let mut exchange = || -> io::Result<String> {
        let mut stream = match connection.take() {
            Some(stream) => stream,
            None => BufReader::new(TcpStream::connect(address)?),
        };
        stream.get_ref().set_read_timeout(Some(Duration::from_secs(60)))?;
        let request = format!("{method} {path} HTTP/1.1\r\nHost: {address}\r\nContent-Length: 0\r\n\r\n");
        stream.get_mut().write_all(request.as_bytes())?;
        let head = read_head(&mut stream)?;
        let header = |wanted: &str| {
            let mut fields = head.iter().filter_map(|line| line.split_once(": "));
            fields.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map_or("", |(_, value)| value)
        };
        let mut body = vec![0; header("content-length").parse().map_err(io::Error::other)?];
        stream.read_exact(&mut body)?;
        if keep_alive && header("connection") != "close" {
            *connection = Some(stream);
        }
        let (status, body) = (head[0].split(' ').nth(1).unwrap_or("0"), String::from_utf8_lossy(&body));
        Ok(format!("{status}\t{}\t{}", header("proxy-status"), body.replace(['\n', '\t'], " ")))
    };
    format!("{path}\t{}", exchange().unwrap_or_else(|error| format!("0\t\t{error}")))
}

/// POSTs, which no proxy may send twice, each to a path of its own, until standard input ends.
/// Every other worker keeps its connection alive.
fn load(address: &str, workers: usize) {
    static STOP: AtomicBool = AtomicBool::new(false);
    let began = Instant::now();
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        STOP.store(true, SeqCst);
    });
    thread::scope(|scope| {
        for worker in 0..workers {
            scope.spawn(move || {
                let mut connection = None;
                for number in (0..).take_while(|_| !STOP.load(SeqCst) && began.elapsed() < CLIENT_LIFE) {
                    let path = format!("/{worker}-{number}");
                    println!("{}", call(&mut connection, address, "POST", &path, worker % 2 == 0));
                    thread::sleep(Duration::from_millis(30));
                }
            });
        }
    });
}

/// Asks every millisecond, and prints a line the moment that the answer holds `text`.
fn poll(address: &str, path: &str, text: &str) {
    let (began, mut connection) = (Instant::now(), None);
    println!("polling");
    while began.elapsed() < CLIENT_LIFE {
        if call(&mut connection, address, "GET", path, true).contains(text) {
            return println!("seen");
        }
        thread::sleep(Duration::from_millis(1));
    }
}
