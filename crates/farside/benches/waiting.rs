//! What waiting costs on this machine: `cargo bench -p farside --bench waiting`.
//!
//! Arguments choose among `threads`, `words`, `busy`, `tokio` and `idle`. A round trip is of 8 bytes,
//! to a second process that waits in the same way.

use std::error::Error;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use farside::{Access, Config, Context, Endpoint, Mode, Shared, Signal, Until};
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Runtime};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
const WARM_UP: Duration = Duration::from_millis(300);
const ROW: Duration = Duration::from_secs(1);

/// Where tokio runs the code that awaits.
const PLACES: [&str; 3] = ["one thread", "spawned task", "block_on"];

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    if let ["echo", transport, way] = arguments[..] {
        return echo(transport, way);
    } else if !arguments.contains(&"--bench") {
        eprintln!("run this through cargo bench");
        return Ok(());
    }
    let parts = [
        ("threads", threads as fn() -> Result),
        ("busy", busy),
        ("tokio", on_tokio),
        ("words", words),
        ("idle", idle),
    ];
    println!("| Round trips | Median, us | Mean, us | p99, us |\n|---|--:|--:|--:|");
    let is_chosen = |name: &str| arguments.len() == 1 || arguments.contains(&name);
    parts.into_iter().filter(|(name, _)| is_chosen(name)).try_for_each(|(_, part)| part())
}

fn context(transport: &str) -> Result<Context> {
    let mut config = Config::from_env()?;
    config.set("transports", transport)?;
    config.set("secret", "a secret for this benchmark")?;
    Ok(Context::with_config(config)?)
}

fn runtime(place: &str) -> Result<Runtime> {
    let mut builder = match place {
        "one thread" => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    Ok(builder.enable_all().build()?)
}

async fn run_at<T: Send + 'static>(
    place: &str,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    if place == "spawned task" { tokio::spawn(work).await? } else { work.await }
}

/// A process that sends back what it gets.
struct Echo {
    process: Child,
    address: String,
}

impl Echo {
    fn start(transport: &str, way: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut process = command.args(["echo", transport, way]).stdout(Stdio::piped()).spawn()?;
        let line = BufReader::new(process.stdout.take().ok_or("no output")?).lines().next();
        Ok(Self { process, address: line.ok_or("the echo has failed")?? })
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn echo(transport: &str, way: &str) -> Result {
    let mut word = [0u8; 8];
    if transport == "std" {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        println!("{}", listener.local_addr()?);
        let mut stream = listener.accept()?.0;
        stream.set_nodelay(true)?;
        while stream.read_exact(&mut word).is_ok() {
            stream.write_all(&word)?;
        }
    } else if way == "blocking" {
        let listener = context(transport)?.worker()?.listen("127.0.0.1:0")?;
        println!("{}", listener.local_addr());
        let client = listener.accept()?;
        while client.recv(0, &mut word).is_ok() {
            client.send(0, &word)?;
        }
    } else {
        let context = context(transport)?;
        runtime(way)?.block_on(run_at(way, async move {
            let listener = context.tokio_worker()?.listen("127.0.0.1:0")?;
            println!("{}", listener.local_addr());
            let (client, mut word) = (listener.start_accept().await?, word.to_vec());
            while let Ok(received) = client.start_recv(0, word).await {
                word = client.start_send(0, received.buffer).await?;
            }
            Ok(())
        }))?;
    }
    Ok(())
}

/// Times the passes of a loop.
struct Laps {
    start: Instant,
    last: Instant,
    times: Vec<Duration>,
}

impl Laps {
    fn new() -> Self {
        let now = Instant::now();
        Self { start: now + WARM_UP, last: now, times: Vec::new() }
    }

    fn go_on(&mut self) -> bool {
        let now = Instant::now();
        if now > self.start {
            self.times.push(now - self.last);
        }
        self.last = now;
        now < self.start + ROW
    }

    fn print(mut self, name: &str) {
        self.times.sort();
        let mean = self.times.iter().sum::<Duration>() / self.times.len() as u32;
        let at = |percent: usize| self.times[self.times.len() * percent / 100];
        let [median, mean, p99] = [at(50), mean, at(99)].map(|time| time.as_secs_f64() * 1e6);
        println!("| {name} | {median:.1} | {mean:.1} | {p99:.1} |");
    }
}

fn round_trips<M: Mode>(server: &Endpoint<M>, name: &str) -> Result {
    let (mut laps, mut word) = (Laps::new(), [0u8; 8]);
    while laps.go_on() {
        server.send(0, &word)?;
        server.recv(0, &mut word)?;
    }
    laps.print(name);
    Ok(())
}

fn threads() -> Result {
    for (transport, count) in TRANSPORTS.into_iter().flat_map(|it| [(it, 0), (it, 30)]) {
        let echo = Echo::start(transport, "blocking")?;
        let server = context(transport)?.shared_worker()?.connect(&echo.address)?;
        thread::scope(|scope| {
            for _ in 0..count {
                scope.spawn(|| server.recv(1, &mut [0u8; 8]));
            }
            let name = format!("{transport}, beside {count} threads that block in recv");
            let outcome = round_trips(&server, &name);
            server.abort();
            outcome
        })?;
    }
    Ok(())
}

fn busy() -> Result {
    let (count, is_over) = (3 * thread::available_parallelism()?.get(), AtomicBool::new(false));
    let name = |what: &str| format!("{what}, beside {count} threads that spin");
    let measure = || -> Result {
        let echo = Echo::start("std", "blocking")?;
        let (mut stream, mut word) = (TcpStream::connect(&echo.address)?, [0u8; 8]);
        stream.set_nodelay(true)?;
        let mut laps = Laps::new();
        while laps.go_on() {
            stream.write_all(&word)?;
            stream.read_exact(&mut word)?;
        }
        laps.print(&name("std::net::TcpStream"));
        TRANSPORTS.into_iter().try_for_each(|transport| {
            let echo = Echo::start(transport, "blocking")?;
            round_trips(&context(transport)?.worker()?.connect(&echo.address)?, &name(transport))
        })
    };
    thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let outcome = measure();
        is_over.store(true, Relaxed);
        outcome
    })
}

async fn awaited_round_trips(server: Endpoint<Shared>) -> Result<Laps> {
    let (mut laps, mut word) = (Laps::new(), vec![0u8; 8]);
    while laps.go_on() {
        word = server.start_send(0, word).await?;
        word = server.start_recv(0, word).await?.buffer;
    }
    Ok(laps)
}

fn on_tokio() -> Result {
    for (transport, place) in TRANSPORTS.into_iter().flat_map(|it| PLACES.map(|at| (it, at))) {
        let echo = Echo::start(transport, place)?;
        let laps = runtime(place)?.block_on(async {
            let worker = context(transport)?.tokio_worker()?;
            let server = worker.start_connect(&echo.address, &[]).await?;
            run_at(place, awaited_round_trips(server)).await
        })?;
        laps.print(&format!("{transport}, tokio, {place}"));
    }
    Ok(())
}

/// Starts many waits, and then signals their words in a scattered order, each after the last has ended.
fn words() -> Result {
    println!(
        "\n| Pending waits on words | Start, us each | Signal and end, us each |\n|--:|--:|--:|"
    );
    for count in [3_000, 30_000] {
        let context = context("shm")?;
        let (owner, writer) = (context.worker()?, context.worker()?);
        let listener = owner.listen("127.0.0.1:0")?;
        let connecting = writer.start_connect(listener.local_addr(), &[]);
        let (_accepted, region) = (listener.accept()?, context.region(8 * count, Access::ALL)?);
        let (remote, queue) =
            (connecting.wait()?.unpack(&region.key())?, owner.completion_queue()?);
        let each = |start: Instant| start.elapsed().as_secs_f64() * 1e6 / count as f64;

        let start = Instant::now();
        for index in 0..count {
            queue.push(owner.start_wait_until(&region, 8 * index, Until::Equal(1)), |it| it)?;
        }
        let (starting, start) = (each(start), Instant::now());
        for index in 0..count {
            remote.put_signal(0, "", Signal::set(8 * (index * 7919 % count), 1))?;
            queue.wait()?.ok_or("a wait is missing")??;
        }
        println!("| {count} | {starting:.2} | {:.2} |", each(start));
    }
    Ok(())
}

/// After some traffic, one task awaits a message and another a caller.
fn idle() -> Result {
    println!("\n| Idle tokio service | Share of a core, % |\n|---|--:|");
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    for transport in TRANSPORTS {
        let echo = Echo::start(transport, "blocking")?;
        runtime("spawned task")?.block_on(async {
            let worker = context(transport)?.tokio_worker()?;
            let (server, listener) =
                (worker.connect(&echo.address)?, worker.listen("127.0.0.1:0")?);
            tokio::spawn(listener.start_accept());
            tokio::spawn(server.start_recv(1, vec![0u8; 8]));
            run_at("spawned task", awaited_round_trips(server.clone())).await?;
            let (before, start) = (cpu_time()?, Instant::now());
            tokio::time::sleep(3 * ROW).await;
            let share = (cpu_time()? - before).div_duration_f64(start.elapsed());
            println!("| {transport} | {:.3} |", 100.0 * share);
            Result::Ok(())
        })?;
    }
    Ok(())
}
