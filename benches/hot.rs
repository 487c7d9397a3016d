//! The pieces of anteroom's own work that every request costs: `cargo bench --features internals`.

use criterion::{Criterion, criterion_group, criterion_main};

fn hot_pieces(criterion: &mut Criterion) {
    for (name, mut piece) in anteroom::internals::hot_pieces() {
        criterion.bench_function(name, |bencher| bencher.iter(&mut piece));
    }
}

criterion_group!(benches, hot_pieces);
criterion_main!(benches);
