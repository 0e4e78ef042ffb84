from fault_injection import inject_fault

import bench


@bench.method("faulty")
def adapt(model, stream):
    for step, images in enumerate(stream):
        if step == 1:
            inject_fault()
        yield model(images) + model(images / 2)
