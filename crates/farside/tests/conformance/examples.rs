//! The examples' servers and clients, on every transport. `tests/examples.rs` runs them as programs.

#[expect(dead_code, reason = "its main is not used")]
#[path = "../../examples/key_value.rs"]
mod key_value;
#[expect(dead_code, reason = "its main is not used")]
#[path = "../../examples/page_transfer.rs"]
mod page_transfer;

use farside::Transport;

use crate::cases::rounds;
use crate::on_every_transport;
use crate::support::{Process, Test};

on_every_transport!(no_reader_of_the_store_sees_a_torn_value, scattered_pages_arrive_intact);

/// Runs a server that never returns, until the other ranks have finished.
fn in_background(process: &Process, serve: impl FnOnce(&Process) + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| serve(process));
        process.barrier();
        process.finish();
    })
}

fn no_reader_of_the_store_sees_a_torn_value(transport: Transport) {
    // A value's length follows from its bytes, which are all alike.
    let value = |byte: u8| vec![byte; 2000 + 8 * usize::from(byte)];
    Test::on(transport).run(3, |process| {
        if process.rank == 0 {
            in_background(process, |process| {
                let worker = process.context().worker().unwrap();
                key_value::serve(&worker, &process.listen(&worker)).unwrap();
            });
        }
        let worker = process.context().worker().unwrap();
        let client = key_value::Client::connect(&worker, &process.peer(0).hear_text()).unwrap();
        if process.rank == 1 {
            (0..rounds(1500)).for_each(|round| client.set("hot", &value(round as u8)).unwrap());
            assert!(client.set("hot", &[0; 5000]).unwrap_err().to_string().contains("4076"));
            client.set("hot", b"last").unwrap();
        } else {
            assert_eq!(client.get("absent").unwrap(), None);
            let reads = std::iter::repeat_with(|| client.get("hot").unwrap());
            for found in reads.skip_while(Option::is_none).map(Option::unwrap) {
                if found == b"last" {
                    break;
                }
                assert!(found == value(found[0]), "a torn value");
            }
        }
        process.barrier();
    });
}

fn scattered_pages_arrive_intact(transport: Transport) {
    let pages = rounds(1024);
    Test::on(transport).run(2, |process| {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let worker = runtime.block_on(async { process.context().tokio_worker().unwrap() });
        if process.rank == 0 {
            in_background(process, |process| {
                let listener = process.listen(&worker);
                runtime.block_on(page_transfer::serve(&worker, &listener, pages)).unwrap();
            });
        }
        let address = process.peer(0).hear_text();
        let fetch = || page_transfer::fetch(&worker, &address, pages);
        runtime.block_on(async { tokio::try_join!(fetch(), fetch()) }).unwrap();
        process.barrier();
    });
}
